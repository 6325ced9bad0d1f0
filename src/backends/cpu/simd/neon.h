// The vector layer on NEON. The includer may define SKIFF_DOTPROD, and with it SKIFF_I8MM.
#pragma once

#define SKIFF_VECTOR_BYTES 16
#include "backends/cpu/simd/generic.h"

namespace skiff::cpu {
namespace {

using generic::gather;

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
    return as<F32>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}
SKIFF_INLINE F32 load_f16(const void* source) { return as<F32>(vcvt_f32_f16(load<float16x4_t>(source))); }
SKIFF_INLINE F32 load_bf16(const void* source) { return as<F32>(vshll_n_u16(load<uint16x4_t>(source), 16)); }

SKIFF_INLINE U32 shuffle_bytes(U32 bytes, U32 indices) {
    return as<U32>(vqtbl1q_u8(as<uint8x16_t>(bytes), as<uint8x16_t>(indices)));
}
SKIFF_INLINE U32 load_bytes(const void* source) {
    return shuffle_bytes(splat_word(source), U32{0, 1, 2, 3} | 0xffffff00);
}
SKIFF_INLINE void store_bytes(void* destination, U32 words) {
    store_unaligned(destination, shuffle_bytes(words, U32{} + 0x0c080400)[0]);
}
SKIFF_INLINE U32 splat_quads(const void* source) { return load<U32>(source); }
SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) { return shuffle_bytes(splat_quads(table), codes); }

SKIFF_INLINE U32 multiply_pairs(U32 a, U32 b) {
    const auto x = as<int16x8_t>(a), y = as<int16x8_t>(b);
    return as<U32>(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

#ifdef SKIFF_DOTPROD
SKIFF_INLINE U32 dot_signed(U32 sum, U32 codes, U32 bytes) {
    return as<U32>(vdotq_s32(as<int32x4_t>(sum), as<int8x16_t>(codes), as<int8x16_t>(bytes)));
}
template <int QUAD>
SKIFF_INLINE U32 dot_quad(U32 sum, U32 codes, U32 quads) {
    return as<U32>(vdotq_laneq_s32(as<int32x4_t>(sum), as<int8x16_t>(codes), as<int8x16_t>(quads), QUAD));
}
#else
// Two products fit 16 bits, since no activation is -128.
SKIFF_INLINE U32 dot_signed(U32 sum, U32 codes, U32 bytes) {
    const auto x = as<int8x16_t>(codes), y = as<int8x16_t>(bytes);
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return as<U32>(vpadalq_s16(as<int32x4_t>(sum), pairs));
}
template <int QUAD>
SKIFF_INLINE U32 dot_quad(U32 sum, U32 codes, U32 quads) {
    return dot_signed(sum, codes, U32{} + quads[QUAD]);
}
#endif

#ifdef SKIFF_I8MM
SKIFF_INLINE U32 dot_bytes(U32 sum, U32 codes, U32 bytes) {
    return as<U32>(vusdotq_s32(as<int32x4_t>(sum), as<uint8x16_t>(codes), as<int8x16_t>(bytes)));
}
SKIFF_INLINE U32 multiply_octets(U32 sums, U32 rows, U32 tokens) {
    return as<U32>(vmmlaq_s32(as<int32x4_t>(sums), as<int8x16_t>(rows), as<int8x16_t>(tokens)));
}
SKIFF_INLINE U32 splat_octets(const int8_t* first, const int8_t* second) {
    return as<U32>(vcombine_s8(vld1_s8(first), vld1_s8(second)));
}
#endif

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/simd/arm.h"
