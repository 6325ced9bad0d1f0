// The vector layer on 256 bits, except for the products of bytes.
#pragma once

#define SKIFF_VECTOR_BYTES 32
#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 16;

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
SKIFF_INLINE F32 load_f16(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
SKIFF_INLINE F32 load_bf16(const void* source) {
    return as<F32>(as<U32>(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
}
SKIFF_INLINE U32 load_bytes(const void* source) { return as<U32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source))); }

SKIFF_INLINE void store_bytes(void* destination, U32 words) {
    const __m256i quads = _mm256_shuffle_epi8(as<__m256i>(words), _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(destination, _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1)));
}

SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) {
    return as<U32>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), as<__m256i>(codes)));
}

// Faster than the gather instruction where that is microcode: on AMD's processors, and on many of Intel's.
SKIFF_INLINE U32 gather(const uint32_t* words, const uint32_t* indices) {
    __m256i pairs[4];
    SKIFF_UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = _mm256_blend_epi32(as<__m256i>(words[indices[2 * i]] + U32{}),
                                      as<__m256i>(words[indices[2 * i + 1]] + U32{}), 0xaa);
    return as<U32>(_mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xcc),
                                      _mm256_blend_epi32(pairs[2], pairs[3], 0xcc), 0xf0));
}

SKIFF_INLINE U32 multiply_pairs(U32 a, U32 b) { return as<U32>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b))); }

}  // namespace
}  // namespace skiff::cpu
