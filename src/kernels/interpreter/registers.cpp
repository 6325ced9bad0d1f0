#include "kernels/interpreter/registers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "formats/half.h"

namespace skiff::kl {
namespace {

// Out of range, GPUs saturate.
template <class Integer>
Integer truncate(float value) {
    using Limits = std::numeric_limits<Integer>;
    return std::isnan(value) ? 0 : static_cast<Integer>(std::clamp<double>(value, Limits::min(), Limits::max()));
}

uint32_t add_byte_products(uint32_t a, uint32_t b, uint32_t sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
    return sum;
}

}  // namespace

Registers::Registers(const Program& program) : program_(program) {
    size_t word_count = 0, index_count = 0;
    for (const Register& value : program.registers) {
        size_t& count = value.type == Type::index ? index_count : word_count;
        starts_.push_back(count);
        count += program.workgroup_size;
    }
    words_.resize(word_count);
    indices_.resize(index_count);
    for (int id = 0; id < std::ssize(program.registers); id++) {
        const std::optional<uint64_t> bits = program.registers[id].constant;
        if (bits && type(id) == Type::index) std::fill_n(indices(id), program.workgroup_size, *bits);
        if (bits && type(id) != Type::index) std::fill_n(words(id), program.workgroup_size, *bits);
    }
}

template <class T>
auto* Registers::array(int id) {
    if constexpr (sizeof(T) == 8) {
        return indices(id);
    } else {
        return words(id);
    }
}

template <class Result, class... Operands, class Function>
void Registers::apply(const Instruction& instruction, Function function) {
    auto* __restrict result = array<Result>(instruction.result);
    const int lanes = program_.workgroup_size;
    const auto each_lane = [&](const auto*... operands) {
        for (int lane = 0; lane < lanes; lane++) {
            const auto value = static_cast<Result>(function(std::bit_cast<Operands>(operands[lane])...));
            result[lane] = std::bit_cast<std::remove_reference_t<decltype(*result)>>(value);
        }
    };
    [&]<size_t... slot>(std::index_sequence<slot...>) {
        each_lane(array<Operands>(instruction.operands[slot])...);
    }(std::index_sequence_for<Operands...>());
}

template <class T>
bool Registers::compare(const Instruction& instruction) {
    switch (instruction.opcode) {
        case Opcode::equal: apply<uint32_t, T, T>(instruction, std::equal_to()); return true;
        case Opcode::not_equal: apply<uint32_t, T, T>(instruction, std::not_equal_to()); return true;
        case Opcode::less: apply<uint32_t, T, T>(instruction, std::less()); return true;
        case Opcode::less_equal: apply<uint32_t, T, T>(instruction, std::less_equal()); return true;
        default: return false;
    }
}

template <class T>
Status Registers::compute_integer(const Instruction& instruction, Lanes running) {
    using U = std::make_unsigned_t<T>;
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, T>;  // in which the lowest value / -1 is defined
    constexpr U bits = 8 * sizeof(T);
    if (compare<T>(instruction)) return {};

    const Opcode opcode = instruction.opcode;
    const int last = instruction.operands.back();
    const auto any_right = [&](auto is_bad) {
        if (const auto constant = program_.registers[last].constant) return is_bad(*constant);
        return std::ranges::any_of(running, [&, right = array<T>(last)](uint32_t lane) { return is_bad(right[lane]); });
    };
    if ((opcode == Opcode::divide || opcode == Opcode::remainder) && any_right([](U right) { return right == 0; }))
        return fail("integer division by zero");
    if ((opcode == Opcode::shift_left || opcode == Opcode::shift_right) && any_right([](U by) { return by >= bits; }))
        return fail("a shift by {} bits or more", bits);

    // Most divisors are constant powers of two, and hardware division would take half of all time.
    const uint64_t divisor = program_.registers[last].constant.value_or(0);
    const bool by_shift = std::is_unsigned_v<T> && std::has_single_bit(divisor);
    switch (opcode) {
        case Opcode::add: apply<U, U, U>(instruction, std::plus()); break;
        case Opcode::subtract: apply<U, U, U>(instruction, std::minus()); break;
        case Opcode::multiply: apply<U, U, U>(instruction, std::multiplies()); break;
        case Opcode::divide:
            if (by_shift) apply<U, U>(instruction, [shift = std::countr_zero(divisor)](U a) { return a >> shift; });
            if (!by_shift) apply<T, T, T>(instruction, [](Wide a, Wide b) { return b == 0 ? 0 : a / b; });
            break;
        case Opcode::remainder:
            if (by_shift) apply<U, U>(instruction, [mask = static_cast<U>(divisor - 1)](U a) { return a & mask; });
            if (!by_shift) apply<T, T, T>(instruction, [](Wide a, Wide b) { return b == 0 ? 0 : a % b; });
            break;
        case Opcode::minimum: apply<T, T, T>(instruction, [](T a, T b) { return std::min(a, b); }); break;
        case Opcode::maximum: apply<T, T, T>(instruction, [](T a, T b) { return std::max(a, b); }); break;
        case Opcode::bit_and: apply<U, U, U>(instruction, std::bit_and()); break;
        case Opcode::bit_or: apply<U, U, U>(instruction, std::bit_or()); break;
        case Opcode::bit_xor: apply<U, U, U>(instruction, std::bit_xor()); break;
        case Opcode::shift_left: apply<U, U, U>(instruction, [](U a, U by) { return a << by % bits; }); break;
        case Opcode::shift_right: apply<T, T, U>(instruction, [](T a, U by) { return a >> by % bits; }); break;
        case Opcode::choose:
            apply<U, uint32_t, U, U>(instruction, [](uint32_t condition, U a, U b) { return condition ? a : b; });
            break;
        case Opcode::convert:
            if (type(instruction.result) == Type::f32) {
                apply<float, T>(instruction, std::identity());
            } else if (type(instruction.result) == Type::index) {
                apply<uint64_t, T>(instruction, std::identity());
            } else {
                apply<uint32_t, U>(instruction, std::identity());
            }
            break;
        case Opcode::reinterpret: apply<uint32_t, uint32_t>(instruction, std::identity()); break;
        case Opcode::unpack_f16:
            apply<float, uint32_t>(instruction, [](uint32_t word) { return f16_to_float(word & 0xffff); });
            break;
        case Opcode::dot_i8: apply<uint32_t, uint32_t, uint32_t, uint32_t>(instruction, add_byte_products); break;
        default: broken_invariant("the opcode takes integers", __FILE__, __LINE__);
    }
    return {};
}

void Registers::compute_float(const Instruction& instruction) {
    if (compare<float>(instruction)) return;
    const auto unary = [&](auto function) { apply<float, float>(instruction, function); };
    const auto binary = [&](auto function) { apply<float, float, float>(instruction, function); };
    switch (instruction.opcode) {
        case Opcode::add: return binary(std::plus());
        case Opcode::subtract: return binary(std::minus());
        case Opcode::multiply: return binary(std::multiplies());
        case Opcode::divide: return binary(std::divides());
        case Opcode::minimum: return binary([](float a, float b) { return b < a || std::isnan(a) ? b : a; });
        case Opcode::maximum: return binary([](float a, float b) { return b > a || std::isnan(a) ? b : a; });
        case Opcode::negate: return unary(std::negate());
        case Opcode::abs: return unary([](float x) { return std::abs(x); });
        case Opcode::round: return unary([](float x) { return std::round(x); });
        case Opcode::sqrt: return unary([](float x) { return std::sqrt(x); });
        case Opcode::log: return unary([](float x) { return std::log(x); });
        case Opcode::exp: return unary([](float x) { return std::exp(x); });
        case Opcode::tanh: return unary([](float x) { return std::tanh(x); });
        case Opcode::sin: return unary([](float x) { return std::sin(x); });
        case Opcode::cos: return unary([](float x) { return std::cos(x); });
        // The product is exact in f64. Unlike std::fma, this needs no special instruction to be fast.
        case Opcode::fma:
            return apply<float, float, float, float>(instruction,
                                                     [](double a, double b, double c) { return a * b + c; });
        case Opcode::choose:
            return apply<float, uint32_t, float, float>(
                instruction, [](uint32_t condition, float a, float b) { return condition ? a : b; });
        case Opcode::convert:
            if (type(instruction.result) == Type::i32) return apply<int32_t, float>(instruction, truncate<int32_t>);
            return apply<uint32_t, float>(instruction, truncate<uint32_t>);
        case Opcode::reinterpret: return apply<uint32_t, uint32_t>(instruction, std::identity());
        case Opcode::pack_f16:
            return apply<uint32_t, float, float>(instruction, [](float low, float high) {
                return float_to_f16(low) | uint32_t{float_to_f16(high)} << 16;
            });
        default: broken_invariant("the opcode takes floats", __FILE__, __LINE__);
    }
}

Status Registers::compute(const Instruction& instruction, Lanes running) {
    switch (type(instruction.operands.back())) {
        case Type::f32: compute_float(instruction); return {};
        case Type::i32: return compute_integer<int32_t>(instruction, running);
        case Type::index: return compute_integer<uint64_t>(instruction, running);
        default: return compute_integer<uint32_t>(instruction, running);
    }
}

}  // namespace skiff::kl
