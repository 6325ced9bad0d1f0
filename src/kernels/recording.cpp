#include "kernels/recording.h"

#include <bit>
#include <utility>

#include "base/result.h"

namespace skiff::kl {
namespace {

thread_local Recording* active = nullptr;

// The right operand that leaves an integer unchanged.
std::optional<uint64_t> identity_of(Opcode opcode) {
    switch (opcode) {
        case Opcode::add:
        case Opcode::subtract:
        case Opcode::shift_left:
        case Opcode::shift_right: return 0;
        case Opcode::multiply:
        case Opcode::divide: return 1;
        default: return std::nullopt;
    }
}

// The result for two unsigned constants. What is an error on the device stays one.
std::optional<uint32_t> fold(Opcode opcode, uint32_t a, uint32_t b) {
    switch (opcode) {
        case Opcode::add: return a + b;
        case Opcode::subtract: return a - b;
        case Opcode::multiply: return a * b;
        case Opcode::divide: return b != 0 ? std::optional(a / b) : std::nullopt;
        case Opcode::remainder: return b != 0 ? std::optional(a % b) : std::nullopt;
        case Opcode::less: return a < b;
        default: return std::nullopt;
    }
}

}  // namespace

int64_t Program::workgroup_memory_bytes() const {
    int64_t bytes = 0;
    for (const Memory& memory : memories)
        if (memory.space == Space::workgroup) bytes += (memory.size + 3) / 4 * 16;
    return bytes;
}

Recording::Recording(std::string name, int workgroup_size, Target target)
    : Recording(Program{std::move(name), workgroup_size, target}) {}

Recording::Recording(Program program) : program_(std::move(program)), visible_(program_.registers.size(), true) {
    SKIFF_ASSERT(!active && std::has_single_bit<unsigned>(program_.target.subgroup_size));
    SKIFF_ASSERT(program_.workgroup_size > 0 && program_.workgroup_size % program_.target.subgroup_size == 0);
    active = this;
}

Recording::~Recording() { active = nullptr; }

Program Recording::finish() {
    SKIFF_ASSERT(!has_overflowed_);
    return std::move(program_);
}

Recording& Recording::current() { return SKIFF_ASSERT(active), *active; }

int Recording::constant(Type type, uint64_t bits) {
    const auto [entry, is_new] = constants_.try_emplace({type, bits});
    if (is_new) {
        entry->second = new_register(type);
        program_.registers.back().constant = bits;
    }
    return entry->second;
}

int Recording::declare(Memory memory) {
    program_.memories.push_back(memory);
    return static_cast<int>(program_.memories.size()) - 1;
}

int Recording::new_register(Type type) {
    program_.registers.push_back({type});
    visible_.push_back(true);
    return static_cast<int>(visible_.size()) - 1;
}

int Recording::compute(Opcode opcode, Type type, std::initializer_list<int> operands) {
    const auto operand = [&](int i) { return program_.registers[operands.begin()[i]]; };
    if (opcode == Opcode::choose && operand(0).constant) return operands.begin()[*operand(0).constant ? 1 : 2];
    if (operands.size() == 2 && operand(0).type == Type::u32 && operand(0).constant && operand(1).constant)
        if (const auto folded = fold(opcode, *operand(0).constant, *operand(1).constant))
            return constant(type, *folded);
    const std::optional<uint64_t> identity = identity_of(opcode);
    if (identity && type != Type::f32 && operand(1).constant == identity) return *operands.begin();
    const int result = new_register(type);
    append({opcode, result, operands});
    return result;
}

void Recording::append(Instruction instruction) {
    // This fails when a value leaves a branch or a loop other than through a Var.
    for (const int operand : instruction.operands) SKIFF_ASSERT(visible_[operand]);
    block_->push_back(std::move(instruction));
}

std::vector<Instruction> Recording::record_block(const std::function<void()>& body) {
    std::vector<Instruction> block;
    std::vector<Instruction>* const outer = std::exchange(block_, &block);
    const size_t first = visible_.size();
    body();
    for (size_t id = first; id < visible_.size(); id++) visible_[id] = program_.registers[id].constant.has_value();
    block_ = outer;
    return block;
}

}  // namespace skiff::kl
