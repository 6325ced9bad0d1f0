// The vector layer on AVX-512. An includer with VNNI defines SKIFF_BYTE_DOT.
#pragma once

#define SKIFF_VECTOR_BYTES 64
#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 32;
// The unmasked intrinsics start from an undefined vector, which GCC 12 warns of.
constexpr __mmask16 all_lanes = 0xffff;

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
SKIFF_INLINE F32 load_f16(const void* source) { return _mm512_maskz_cvtph_ps(all_lanes, load<__m256i>(source)); }
SKIFF_INLINE F32 load_bf16(const void* source) {
    return as<F32>(as<U32>(_mm512_maskz_cvtepu16_epi32(all_lanes, load<__m256i>(source))) << 16);
}
SKIFF_INLINE U32 load_bytes(const void* source) {
    return as<U32>(_mm512_maskz_cvtepu8_epi32(all_lanes, load<__m128i>(source)));
}
SKIFF_INLINE void store_bytes(void* destination, U32 words) {
    store(destination, _mm512_maskz_cvtepi32_epi8(all_lanes, as<__m512i>(words)));
}

SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) {
    return as<U32>(
        _mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(all_lanes, load<__m128i>(table)), as<__m512i>(codes)));
}

// Faster than the gather instruction where that is microcode: on AMD's processors, and on many of Intel's.
SKIFF_INLINE U32 gather(const uint32_t* words, const uint32_t* indices) {
    __m512i parts[4];
    SKIFF_UNROLL
    for (int i = 0; i < lanes; i++) {
        const __m512i word = _mm512_set1_epi32(static_cast<int>(words[indices[i]]));
        parts[i / 4] = i % 4 == 0 ? word : _mm512_mask_blend_epi32(0x1111 << i % 4, parts[i / 4], word);
    }
    return as<U32>(_mm512_mask_blend_epi32(0xff00, _mm512_mask_blend_epi32(0xf0f0, parts[0], parts[1]),
                                           _mm512_mask_blend_epi32(0xf0f0, parts[2], parts[3])));
}

SKIFF_INLINE U32 multiply_pairs(U32 a, U32 b) { return as<U32>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b))); }

#ifdef SKIFF_BYTE_DOT
SKIFF_INLINE U32 dot_bytes(U32 sum, U32 codes, U32 bytes) {
    return as<U32>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(codes), as<__m512i>(bytes)));
}
#else
SKIFF_INLINE U16 multiply_bytes(U32 codes, U32 bytes) {
    return as<U16>(_mm512_maddubs_epi16(as<__m512i>(codes), as<__m512i>(bytes)));
}
SKIFF_INLINE U16 multiply_signed_bytes(U32 a, U32 b) {
    const __m512i signs = as<__m512i>(a), bytes = as<__m512i>(b);
    const __m512i turned = _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), __m512i{}, bytes);
    return multiply_bytes(as<U32>(_mm512_abs_epi8(signs)), as<U32>(turned));
}
#endif

}  // namespace
}  // namespace skiff::cpu
