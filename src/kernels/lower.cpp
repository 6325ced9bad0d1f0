#include "kernels/lower.h"

#include <limits>
#include <numbers>

#include "kernels/scalar.h"

namespace skiff::kl {
namespace {

constexpr uint32_t sign_bit = 0x80000000;

F32 with_sign_of(F32 source, F32 magnitude) {
    return float_from_bits(bits_of(magnitude) | (bits_of(source) & sign_bit));
}

// Coefficients from the highest power down.
F32 polynomial(F32 x, std::initializer_list<float> coefficients) {
    std::optional<F32> sum;
    for (const float coefficient : coefficients) sum = sum ? fma(*sum, x, coefficient) : coefficient;
    return *sum;
}

// One step of Newton's method. At zero and infinity it gives no number, and the estimate is right.
F32 refined(F32 estimate, F32 residual, F32 inverse_slope) {
    const F32 better = fma(residual, inverse_slope, estimate);
    return choose(abs(better) <= std::numeric_limits<float>::max() && residual != 0, better, estimate);
}

F32 exact_quotient(F32 a, F32 b) {
    const F32 estimate = a / b;
    return refined(estimate, fma(-estimate, b, a), 1 / b);
}

F32 exact_root(F32 x) {
    const F32 estimate = sqrt(x);
    return refined(estimate, fma(-estimate, estimate, x), 0.5f / estimate);
}

F32 round_away(F32 x) {
    constexpr float below_half = 0x1.fffffep-2f;
    return choose(abs(x) < 0x1p23f, with_sign_of(x, F32(I32(min(abs(x), 0x1p23f) + below_half))), x);
}

// Near one, where the logarithm is small, it is 2 atanh((x - 1) / (x + 1)).
F32 precise_log(F32 x) {
    const F32 s = (x - 1) / (x + 1);
    const F32 series = s * polynomial(s * s, {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2});
    return choose(x > 0.5f && x < 2, series, log(x));
}

// Near zero it is Lambert's continued fraction, cut short.
F32 precise_tanh(F32 x) {
    const F32 near = x * (polynomial(x * x, {21, 1260, 10395}) / polynomial(x * x, {1, 210, 4725, 10395}));
    return choose(abs(x) >= 1, with_sign_of(x, 1 - 2 / (exp(2 * min(abs(x), 20)) + 1)), near);
}

// The fraction of a turn in an angle of 1/2 or more, in units of 2^-64. Of 1 / (2 pi), only the 64 bits at the angle's
// exponent matter: earlier ones give whole turns.
Index turns_in(F32 angle) {
    constexpr std::array<uint32_t, 7> digits = {0,          0x28be60db, 0x9391054a, 0x7f09d5f4,
                                                0x7d4d3770, 0x36d8a566, 0x4f10e410};
    const U32 bits = bits_of(angle), first_bit = max(bits >> 23 & 255, 126) - 118;
    const auto word = [&](int after) {
        U32 chosen = digits[after];
        for (int i = 1; i < 5; i++) chosen = choose(first_bit / 32 == i, U32(digits[i + after]), chosen);
        return Index(chosen);
    };
    const Index shift = first_bit % 32;
    return ((word(0) << 32 | word(1)) << shift | word(2) << shift >> 32) * ((bits & 0x7fffff) | 0x800000);
}

// sin(angle + quarters * pi / 2), for an angle that is not negative.
F32 turned_sine(F32 angle, int quarters) {
    const Index turns = turns_in(angle);
    const Bool is_small = angle < 0.75f;
    const U32 quadrant = choose(is_small, U32(0), U32((turns + (uint64_t{1} << 61)) >> 62)) + quarters;
    const F32 rest = choose(is_small, angle, F32(I32(turns >> 30)) * (std::numbers::pi_v<float> * 0x1p-33f));
    const F32 square = rest * rest;
    const F32 sine = fma(rest * square, polynomial(square, {1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6}), rest);
    const F32 cosine = polynomial(square, {-1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -0.5f, 1});
    const U32 bits = bits_of(choose(quadrant % 2 == 0, sine, cosine)) ^ (quadrant / 2 << 31);
    return float_from_bits(choose(bits_of(angle) < 0x7f800000, bits, U32(0x7fc00000)));
}

F32 precise_sin(F32 x) { return float_from_bits(bits_of(turned_sine(abs(x), 0)) ^ (bits_of(x) & sign_bit)); }

U32 nearest_f16(F32 x) {
    constexpr uint32_t exponent_difference = (127 - 15) << 23, infinity = 0x7c00;
    const U32 bits = bits_of(abs(x));
    // Floats from 1/2 are spaced as f16's subnormals are, so the addition rounds.
    const U32 subnormal = bits_of(abs(x) + 0.5f) - std::bit_cast<uint32_t>(0.5f);
    const U32 normal = min((bits - exponent_difference + 0xfff + (bits >> 13 & 1)) >> 13, infinity);
    const U32 magnitude = choose(bits > 0x7f800000, U32(0x7e00), choose(abs(x) < 0x1p-14f, subnormal, normal));
    return magnitude | (bits_of(x) & sign_bit) >> 16;
}

I32 dot_by_bytes(U32 a, U32 b, I32 sum) {
    for (int shift = 0; shift < 32; shift += 8) sum = sum + (I32(a << shift) >> 24) * (I32(b << shift) >> 24);
    return sum;
}

Index upper_half_of_product(Index a, uint64_t b) {
    const uint64_t b_low = b & UINT32_MAX, b_high = b >> 32;
    const Index a_low = U32(a), a_high = U32(a >> 32);
    const Index middle = a_high * b_low + (a_low * b_low >> 32);
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + Index(U32(middle))) >> 32);
}

// By Granlund and Montgomery's multiplier, which has 65 bits: the leading one is added in halves.
Index index_quotient(Index x, uint64_t divisor) {
    const int bits = std::bit_width(divisor - 1);
    if (std::has_single_bit(divisor)) return x >> bits;
    uint64_t multiplier = 0, rest = (uint64_t{1} << bits) - divisor;
    for (int bit = 0; bit < 64; bit++) {
        multiplier = 2 * multiplier + 2 * rest / divisor;
        rest = 2 * rest % divisor;
    }
    const Index estimate = upper_half_of_product(x, multiplier + 1);
    return (estimate + ((x - estimate) >> 1)) >> (bits - 1);
}

std::optional<int> substitute_index_division(const Instruction& instruction) {
    if (instruction.opcode != Opcode::divide && instruction.opcode != Opcode::remainder) return std::nullopt;
    const Register right = Recording::current().program().registers[instruction.operands[1]];
    const uint64_t divisor = right.constant.value_or(0);
    if (right.type != Type::index || divisor == 0 || divisor > INT64_MAX) return std::nullopt;
    const Index x = Index::in_register(instruction.operands[0]), quotient = index_quotient(x, divisor);
    return (instruction.opcode == Opcode::divide ? quotient : x - quotient * divisor).id();
}

// Records a substitute, if the instruction needs one, and gives the register of its result.
std::optional<int> substitute(const Instruction& instruction, const NativeOps& native) {
    const auto real = [&](int i) { return F32::in_register(instruction.operands[i]); };
    const auto word = [&](int i) { return U32::in_register(instruction.operands[i]); };
    if (!native.index_division)
        if (const std::optional<int> result = substitute_index_division(instruction)) return result;
    switch (instruction.opcode) {
        case Opcode::divide:
            if (native.exact_division || Recording::current().program().registers[instruction.result].type != Type::f32)
                break;
            return exact_quotient(real(0), real(1)).id();
        case Opcode::sqrt:
            if (native.exact_division) break;
            return exact_root(real(0)).id();
        case Opcode::round: return round_away(real(0)).id();
        case Opcode::log: return precise_log(real(0)).id();
        case Opcode::tanh: return precise_tanh(real(0)).id();
        case Opcode::sin: return precise_sin(real(0)).id();
        case Opcode::cos: return turned_sine(abs(real(0)), 1).id();
        case Opcode::pack_f16:
            if (native.nearest_f16) break;
            return (nearest_f16(real(0)) | nearest_f16(real(1)) << 16).id();
        case Opcode::dot_i8:
            if (native.integer_dot) break;
            return dot_by_bytes(word(0), word(1), I32::in_register(instruction.operands[2])).id();
        default: break;
    }
    return std::nullopt;
}

}  // namespace

Program lower(Program program, const NativeOps& native) {
    std::vector<Instruction> body = std::exchange(program.body, {});
    std::vector<int> renamed(program.registers.size(), -1);
    Recording recording(std::move(program));
    const std::function<void(std::vector<Instruction>&)> record = [&](std::vector<Instruction>& block) {
        for (Instruction& instruction : block) {
            for (int& operand : instruction.operands)
                if (renamed[operand] >= 0) operand = renamed[operand];
            if (const std::optional<int> result = substitute(instruction, native)) {
                renamed[instruction.result] = *result;
                continue;
            }
            for (std::vector<Instruction>* inner : {&instruction.body, &instruction.otherwise})
                if (!inner->empty()) *inner = recording.record_block([&] { record(*inner); });
            recording.append(std::move(instruction));
        }
    };
    record(body);
    return recording.finish();
}

}  // namespace skiff::kl
