#pragma once

#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {

// Floats of this size are spaced by one, so adding it rounds to an integer, which the low bits then hold.
constexpr float rounder = 0x1.8p23f;

SKIFF_INLINE U32 round_to_integer(F32 x) { return as<U32>(x + rounder) - std::bit_cast<uint32_t>(rounder); }

// For x up to 88, within 3e-7 relative. It keeps NaN, and gives zero below `least`: by default, for subnormals.
SKIFF_INLINE F32 exp_unchecked(F32 x, float least = -87.0f) {
    const F32 rounded = multiply_add(x, splat(1.442695041f), splat(rounder + 127)), n = rounded - (rounder + 127);
    // ln 2 in two parts, the first so short that its product with n is exact.
    const F32 r = multiply_add(n, splat(-1.428606820e-6f), multiply_add(n, splat(-0x1.62e4p-1f), x));
    F32 series = splat(1.0f / 720);
    for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = multiply_add(series, r, splat(coefficient));
    return x < least ? F32{} : series * as<F32>(as<U32>(rounded) << 23);
}

SKIFF_INLINE F32 sigmoid(F32 x) { return 1.0f / (1.0f + exp_unchecked(x < -87.0f ? splat(87) : -x)); }

// Near zero the quotient would cancel, so the series takes over.
SKIFF_INLINE F32 tanh(F32 x) {
    const F32 square = x * x;
    F32 series = splat(62.0f / 2835);
    for (const float coefficient : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f})
        series = multiply_add(series, square, splat(coefficient));
    return square < 0.09f ? series * x : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// Reads one lane's worth of elements in a float format.
template <Format FORMAT>
SKIFF_INLINE F32 load_floats(const std::byte* source) {
    if constexpr (FORMAT == Format::f16) return load_f16(source);
    if constexpr (FORMAT == Format::bf16) return load_bf16(source);
    if constexpr (FORMAT == Format::f32) return load(source);
}

}  // namespace
}  // namespace skiff::cpu
