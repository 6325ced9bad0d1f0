// The kernel language's values. An operation on them computes nothing: it is recorded.
#pragma once

#include <bit>
#include <type_traits>
#include <utility>

#include "base/result.h"
#include "kernels/recording.h"

namespace skiff::kl {

// An immutable value that behaves as the C++ type T. Integers wrap; dividing one by zero, or shifting by its width or
// more, is an error. Each f32 operation rounds by itself: only fma() is fused.
template <class T>
class Scalar {
    using Bool = Scalar<bool>;
    static constexpr bool is_float = std::is_same_v<T, float>, is_bool = std::is_same_v<T, bool>;

public:
    static constexpr Type type = is_bool                       ? Type::boolean
                                 : is_float                    ? Type::f32
                                 : std::is_same_v<T, int32_t>  ? Type::i32
                                 : std::is_same_v<T, uint32_t> ? Type::u32
                                                               : Type::index;

    template <class Literal>
        requires(std::is_same_v<Literal, T> || (std::is_integral_v<Literal> && !is_bool))
    Scalar(Literal literal) {
        if constexpr (!is_float && !is_bool) {
            if (!std::in_range<T>(literal)) Recording::current().note_overflow();
        }
        if constexpr (sizeof(T) == 4) {
            id_ = Recording::current().constant(type, std::bit_cast<uint32_t>(static_cast<T>(literal)));
        } else {
            id_ = Recording::current().constant(type, literal);
        }
    }

    // As static_cast, between f32 and 32-bit integers or among integers. Only U32 to Index is implicit.
    template <class From>
    explicit(type != Type::index || Scalar<From>::type != Type::u32) Scalar(Scalar<From> from)
        : Scalar(compute(Opcode::convert, from)) {
        constexpr Type source = Scalar<From>::type;
        static_assert(!is_bool && source != Type::boolean);
        static_assert(!(is_float && source == Type::index) && !(type == Type::index && source == Type::f32));
    }

    static Scalar in_register(int id) { return Scalar(id, nullptr); }
    template <class... Operands>
    static Scalar compute(Opcode opcode, Operands... operands) {
        return in_register(Recording::current().compute(opcode, type, {operands.id()...}));
    }
    int id() const { return id_; }

    friend Scalar operator+(Scalar a, Scalar b) { return numeric(Opcode::add, a, b); }
    friend Scalar operator-(Scalar a, Scalar b) { return numeric(Opcode::subtract, a, b); }
    friend Scalar operator*(Scalar a, Scalar b) { return numeric(Opcode::multiply, a, b); }
    friend Scalar operator/(Scalar a, Scalar b) { return numeric(Opcode::divide, a, b); }
    // Of a number and NaN, these give the number.
    friend Scalar min(Scalar a, Scalar b) { return numeric(Opcode::minimum, a, b); }
    friend Scalar max(Scalar a, Scalar b) { return numeric(Opcode::maximum, a, b); }

    friend Scalar operator%(Scalar a, Scalar b) { return integral(Opcode::remainder, a, b); }
    friend Scalar operator&(Scalar a, Scalar b) { return integral(Opcode::bit_and, a, b); }
    friend Scalar operator|(Scalar a, Scalar b) { return integral(Opcode::bit_or, a, b); }
    friend Scalar operator^(Scalar a, Scalar b) { return integral(Opcode::bit_xor, a, b); }
    friend Scalar operator<<(Scalar a, Scalar b) { return integral(Opcode::shift_left, a, b); }
    friend Scalar operator>>(Scalar a, Scalar b) { return integral(Opcode::shift_right, a, b); }

    friend Bool operator==(Scalar a, Scalar b) { return Bool::compute(Opcode::equal, a, b); }
    friend Bool operator!=(Scalar a, Scalar b) { return Bool::compute(Opcode::not_equal, a, b); }
    friend Bool operator<(Scalar a, Scalar b) { return Bool::compute(Opcode::less, a, b); }
    friend Bool operator<=(Scalar a, Scalar b) { return Bool::compute(Opcode::less_equal, a, b); }
    friend Bool operator>(Scalar a, Scalar b) { return b < a; }
    friend Bool operator>=(Scalar a, Scalar b) { return b <= a; }

    friend Scalar choose(Bool condition, Scalar a, Scalar b) { return compute(Opcode::choose, condition, a, b); }

private:
    Scalar(int id, std::nullptr_t) : id_(id) {}

    static Scalar numeric(Opcode opcode, Scalar a, Scalar b) {
        static_assert(!is_bool);
        return compute(opcode, a, b);
    }
    static Scalar integral(Opcode opcode, Scalar a, Scalar b) {
        static_assert(!is_float);
        return numeric(opcode, a, b);
    }

    int id_;
};

using Bool = Scalar<bool>;
using I32 = Scalar<int32_t>;
using U32 = Scalar<uint32_t>;
using F32 = Scalar<float>;
using Index = Scalar<uint64_t>;  // a position in a buffer

// Both sides are always evaluated.
inline Bool operator&&(Bool a, Bool b) { return Bool::compute(Opcode::bit_and, a, b); }
inline Bool operator||(Bool a, Bool b) { return Bool::compute(Opcode::bit_or, a, b); }
inline Bool operator!(Bool a) { return a == false; }

inline F32 operator-(F32 x) { return F32::compute(Opcode::negate, x); }
inline F32 abs(F32 x) { return F32::compute(Opcode::abs, x); }
inline F32 round(F32 x) { return F32::compute(Opcode::round, x); }  // halves away from zero
inline F32 sqrt(F32 x) { return F32::compute(Opcode::sqrt, x); }
inline F32 exp(F32 x) { return F32::compute(Opcode::exp, x); }
inline F32 log(F32 x) { return F32::compute(Opcode::log, x); }
inline F32 tanh(F32 x) { return F32::compute(Opcode::tanh, x); }
inline F32 sin(F32 x) { return F32::compute(Opcode::sin, x); }  // precise for any angle, as is cos
inline F32 cos(F32 x) { return F32::compute(Opcode::cos, x); }
inline F32 fma(F32 a, F32 b, F32 c) { return F32::compute(Opcode::fma, a, b, c); }

inline F32 sigmoid(F32 x) { return 1 / (1 + exp(-x)); }
// log(1 + exp(x)). The quotient undoes the rounding of the sum, which would otherwise swallow a small term.
inline F32 softplus(F32 x) {
    const F32 term = exp(-abs(x)), sum = 1 + term;
    return max(x, 0) + choose(sum == 1, term, log(sum) * term / (sum - 1));
}

inline U32 bits_of(F32 x) { return U32::compute(Opcode::reinterpret, x); }
// By the bits, since some compilers assume that there is no NaN.
inline Bool is_nan(F32 x) { return (bits_of(x) & 0x7fffffffu) > 0x7f800000u; }
inline F32 float_from_bits(U32 bits) { return F32::compute(Opcode::reinterpret, bits); }

// Two f16 in a word, rounded to nearest even. A NaN stays one, with any bits.
inline U32 pack_f16(F32 low, F32 high) { return U32::compute(Opcode::pack_f16, low, high); }
inline F32 unpack_f16(U32 word) { return F32::compute(Opcode::unpack_f16, word); }  // the low half
// `sum` plus the products of four pairs of signed bytes.
inline I32 dot_i8(U32 a, U32 b, I32 sum) { return I32::compute(Opcode::dot_i8, a, b, sum); }

}  // namespace skiff::kl
