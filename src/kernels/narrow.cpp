#include "kernels/narrow.h"

#include <algorithm>

#include "kernels/language.h"

namespace skiff::kl {
namespace {

// ---- Arithmetic on pairs of words

struct Pair {
    U32 low, high;
};

std::optional<uint64_t> constant_in(U32 word) { return Recording::current().program().registers[word.id()].constant; }
bool is_zero(U32 word) { return constant_in(word) == 0; }
U32 one_if(Bool condition) { return choose(condition, U32(1), U32(0)); }
U32 plus(U32 a, U32 b) { return is_zero(a) ? b : a + b; }
U32 times(U32 a, U32 b) { return is_zero(a) || is_zero(b) ? U32(0) : a * b; }

Pair pick(Bool condition, Pair a, Pair b) {
    return {choose(condition, a.low, b.low), choose(condition, a.high, b.high)};
}

Bool is_less(Pair a, Pair b) {
    if (is_zero(a.high) && is_zero(b.high)) return a.low < b.low;
    return choose(a.high == b.high, a.low < b.low, a.high < b.high);
}

Pair sum(Pair a, Pair b) {
    const U32 low = a.low + b.low;
    return {low, plus(plus(a.high, b.high), one_if(low < a.low))};
}

Pair difference(Pair a, Pair b) { return {a.low - b.low, a.high - b.high - one_if(a.low < b.low)}; }

Pair product(Pair a, Pair b) {
    const U32 a0 = a.low % 0x10000, a1 = a.low / 0x10000, b0 = b.low % 0x10000, b1 = b.low / 0x10000;
    const U32 middle = times(a1, b0) + (times(a0, b0) >> 16), other = plus(times(a0, b1), middle & 0xffff);
    const U32 carried = plus(times(a1, b1), (middle >> 16) + (other >> 16));
    return {a.low * b.low, carried + times(a.low, b.high) + times(a.high, b.low)};
}

// The bits that cross between the words move in two steps, as one of 32 would be an error.
Pair shifted_left(Pair a, U32 distance) {
    const U32 within = distance % 32, low = a.low << within;
    return pick(distance < 32, {low, a.high << within | a.low >> 1 >> (31 - within)}, {0, low});
}

Pair shifted_right(Pair a, U32 distance) {
    const U32 within = distance % 32;
    if (is_zero(a.high)) return {choose(distance < 32, a.low >> within, U32(0)), 0};
    const U32 high = a.high >> within;
    return pick(distance < 32, {a.low >> within | a.high << 1 << (31 - within), high}, {high, 0});
}

struct Division {
    Pair quotient, rest;
};

Division divide(Pair a, Pair b) {
    if (is_zero(a.high) && is_zero(b.high)) return {{a.low / b.low, 0}, {a.low % b.low, 0}};
    if (const auto divisor = constant_in(b.low); is_zero(b.high) && divisor && std::has_single_bit(*divisor))
        return {shifted_right(a, std::countr_zero(*divisor)), {a.low & (*divisor - 1), 0}};

    const Array<U32> words(4, 0);
    const auto get = [&] { return Division{{words[0], words[1]}, {words[2], words[3]}}; };
    const auto set = [&](const Division& state) {
        for (int i = 0; const U32 word : {state.quotient.low, state.quotient.high, state.rest.low, state.rest.high})
            words[i++] = word;
    };
    // The dividend's bits move into the rest one by one, and the quotient's take their place.
    const auto long_division = [&] {
        set({a, {0, 0}});
        loop(0, 64, 1, [&](U32) {
            const Division state = get();
            Pair rest = shifted_left(state.rest, 1), quotient = shifted_left(state.quotient, 1);
            rest.low = rest.low | state.quotient.high >> 31;
            const Bool fits = !is_less(rest, b);
            quotient.low = quotient.low | one_if(fits);
            set({quotient, pick(fits, difference(rest, b), rest)});
        });
    };
    when((a.high | b.high) != 0, long_division, [&] {
        const U32 divisor = is_zero(b.high) ? b.low : max(b.low, 1);
        set({{a.low / divisor, 0}, {a.low % divisor, 0}});
    });
    return get();
}

// ---- The pass

class Narrowing {
public:
    Narrowing(const Program& program, const std::array<uint32_t, 3>& most_workgroups)
        : registers_(program.registers),
          workgroup_size_(program.workgroup_size),
          most_workgroups_(most_workgroups),
          largest_(registers_.size(), UINT64_MAX),
          words_(registers_.size()) {}

    void record(std::vector<Instruction>& block) {
        for (Instruction& instruction : block) {
            if (instruction.result >= 0) largest_[instruction.result] = bound_of(instruction);
            const bool has_index = (instruction.result >= 0 && is_index(instruction.result)) ||
                                   std::ranges::any_of(instruction.operands, [&](int id) { return is_index(id); });
            if (has_index && instruction.memories[0] < 0)
                record_expression(instruction);
            else
                record_statement(std::move(instruction));
        }
    }

private:
    bool is_index(int id) const { return registers_[id].type == Type::index; }

    uint64_t largest(int id) const {
        if (registers_[id].type != Type::u32 && !is_index(id)) return UINT64_MAX;
        return registers_[id].constant.value_or(
            std::min<uint64_t>(largest_[id], is_index(id) ? UINT64_MAX : UINT32_MAX));
    }

    // No value of an unsigned result is larger. Past the type's range it says nothing.
    uint64_t bound_of(const Instruction& instruction) const {
        const auto most = [&](int i) { return largest(instruction.operands[i]); };
        const auto constant = [&](int i) { return registers_[instruction.operands[i]].constant; };
        uint64_t result = 0;
        switch (instruction.opcode) {
            case Opcode::invocation: return workgroup_size_ - 1;
            case Opcode::workgroup_id: return most_workgroups_[*constant(0)] - 1;
            case Opcode::workgroup_count: return most_workgroups_[*constant(0)];
            case Opcode::add: return __builtin_add_overflow(most(0), most(1), &result) ? UINT64_MAX : result;
            case Opcode::multiply: return __builtin_mul_overflow(most(0), most(1), &result) ? UINT64_MAX : result;
            case Opcode::divide: return most(0) / std::max<uint64_t>(constant(1).value_or(1), 1);
            case Opcode::remainder: return std::min(most(0), most(1) - 1);
            case Opcode::minimum:
            case Opcode::bit_and: return std::min(most(0), most(1));
            case Opcode::maximum: return std::max(most(0), most(1));
            case Opcode::shift_right: return most(0) >> constant(1).value_or(0) % 64;
            case Opcode::choose: return std::max(most(1), most(2));
            case Opcode::convert: return most(0);
            case Opcode::loop: return most(1);
            default: return UINT64_MAX;
        }
    }

    // Of any other type, `low` is the whole value.
    Pair words(int id) const {
        if (words_[id]) return *words_[id];
        if (!is_index(id)) return {U32::in_register(id), 0};
        const uint64_t bits = *registers_[id].constant;
        return {bits & UINT32_MAX, bits >> 32};
    }

    Pair compute(const Instruction& instruction) const {
        const auto in = [&](int i) { return words(instruction.operands[i]); };
        const auto whole = [](auto value) { return Pair{U32::in_register(value.id()), 0}; };
        const auto differ = [&] { return in(0).low != in(1).low || in(0).high != in(1).high; };
        switch (instruction.opcode) {
            case Opcode::add: return sum(in(0), in(1));
            case Opcode::subtract: return difference(in(0), in(1));
            case Opcode::multiply: return product(in(0), in(1));
            case Opcode::divide: return divide(in(0), in(1)).quotient;
            case Opcode::remainder: return divide(in(0), in(1)).rest;
            case Opcode::minimum: return pick(is_less(in(0), in(1)), in(0), in(1));
            case Opcode::maximum: return pick(is_less(in(0), in(1)), in(1), in(0));
            case Opcode::bit_and: return {in(0).low & in(1).low, in(0).high & in(1).high};
            case Opcode::bit_or: return {in(0).low | in(1).low, in(0).high | in(1).high};
            case Opcode::bit_xor: return {in(0).low ^ in(1).low, in(0).high ^ in(1).high};
            case Opcode::shift_left: return shifted_left(in(0), in(1).low);
            case Opcode::shift_right: return shifted_right(in(0), in(1).low);
            case Opcode::equal: return whole(!differ());
            case Opcode::not_equal: return whole(differ());
            case Opcode::less: return whole(is_less(in(0), in(1)));
            case Opcode::less_equal: return whole(!is_less(in(1), in(0)));
            case Opcode::choose: return pick(Bool::in_register(in(0).low.id()), in(1), in(2));
            case Opcode::convert:
                if (registers_[instruction.operands[0]].type == Type::i32) {
                    const I32 value = I32::in_register(in(0).low.id());
                    return {U32(value), U32(value >> 31)};
                }
                return registers_[instruction.result].type == Type::i32 ? whole(I32(in(0).low)) : in(0);
            default: broken_invariant("the opcode takes an Index", __FILE__, __LINE__);
        }
    }

    void record_expression(const Instruction& instruction) {
        const Pair result = compute(instruction);
        const bool is_wide = is_index(instruction.result) && largest(instruction.result) > UINT32_MAX;
        words_[instruction.result] = {result.low, is_wide ? result.high : U32(0)};
    }

    // A variable holds the two words of an Index side by side.
    void record_statement(Instruction instruction) {
        Recording& recording = Recording::current();
        std::vector<int>& operands = instruction.operands;
        const auto variable = [&](int word) {
            return Ref<U32>(instruction.memories[0], (words(operands[0]).low * 2 + word).id());
        };
        if (instruction.opcode == Opcode::load && is_index(instruction.result)) {
            words_[instruction.result] = {variable(0), variable(1)};
            return;
        }
        if (instruction.opcode == Opcode::store && is_index(operands[1])) {
            variable(0) = words(operands[1]).low;
            variable(1) = words(operands[1]).high;
            return;
        }
        const int high = instruction.opcode == Opcode::store_half ? words(operands[0]).high.id() : -1;
        for (int& operand : operands) operand = words(operand).low.id();
        if (high >= 0) operands.push_back(high);
        for (std::vector<Instruction>* inner : {&instruction.body, &instruction.otherwise})
            if (!inner->empty()) *inner = recording.record_block([&] { record(*inner); });
        recording.append(std::move(instruction));
    }

    const std::vector<Register> registers_;  // as they were
    const int workgroup_size_;
    const std::array<uint32_t, 3> most_workgroups_;
    std::vector<uint64_t> largest_;
    std::vector<std::optional<Pair>> words_;
};

void drop_unused(std::vector<Instruction>& block, std::vector<bool>& is_used) {
    std::vector<Instruction> kept;
    for (auto instruction = block.rbegin(); instruction != block.rend(); ++instruction) {
        if (instruction->result >= 0 && instruction->opcode != Opcode::loop) {
            const auto first = is_used.begin() + instruction->result;
            if (std::count(first, first + (instruction->opcode == Opcode::load4 ? 4 : 1), true) == 0) continue;
        }
        drop_unused(instruction->body, is_used);
        drop_unused(instruction->otherwise, is_used);
        for (const int operand : instruction->operands) is_used[operand] = true;
        kept.push_back(std::move(*instruction));
    }
    std::ranges::reverse(kept);
    block = std::move(kept);
}

}  // namespace

Program narrow(Program program, const std::array<uint32_t, 3>& most_workgroups) {
    std::vector<Instruction> body = std::exchange(program.body, {});
    for (Memory& memory : program.memories)
        if (memory.type == Type::index) memory = {memory.space, Type::u32, 2 * memory.size};
    Recording recording(std::move(program));
    Narrowing(recording.program(), most_workgroups).record(body);
    Program narrowed = recording.finish();
    std::vector<bool> is_used(narrowed.registers.size());
    drop_unused(narrowed.body, is_used);
    return narrowed;
}

}  // namespace skiff::kl
