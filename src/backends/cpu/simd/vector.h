// The part of the vector layer that every instruction set shares. The includer defines SKIFF_VECTOR_BYTES, and adds:
//
//   multiply_add(a, b, c)              a * b + c
//   load_f16, load_bf16, load_bytes    one element for each lane, widened
//   store_bytes                        the low byte of each lane
//   look_up(table, codes)              for each byte, its entry among 16
//   gather(words, indices)             for each lane, its word
//   multiply_pairs(a, b)               the products of signed 16-bit pairs, summed to 32 bits
//   dot_bytes(sum, codes, bytes)       with SKIFF_BYTE_DOT: unsigned times signed bytes, summed to 32 bits
//   multiply_bytes(codes, bytes)       without: the same, summed in pairs to 16 bits that must not overflow
//   multiply_signed_bytes(a, b)        and so for signed bytes, where b lies within +-127
//
// generic.h has them all without intrinsics. With SKIFF_SIGNED_DOT, dot_signed is a cheaper dot_bytes for codes below
// 128. With SKIFF_SIGNED_TILES, the includer adds the `Tiles` that kernels/signed_panels.h describes.
//
// Integer vectors are unsigned, so that they may wrap; functions say where they read them as signed.
#pragma once

#include "backends/cpu/simd/prelude.h"
#include "formats/blocks.h"

namespace skiff::cpu {
namespace {

constexpr int vector_bytes = SKIFF_VECTOR_BYTES;
constexpr int lanes = vector_bytes / 4;

using F32 [[gnu::vector_size(vector_bytes)]] = float;
using U32 [[gnu::vector_size(vector_bytes)]] = uint32_t;
using I32 [[gnu::vector_size(vector_bytes)]] = int32_t;
using U16 [[gnu::vector_size(vector_bytes)]] = uint16_t;
using I16 [[gnu::vector_size(vector_bytes)]] = int16_t;
using U8 [[gnu::vector_size(vector_bytes)]] = uint8_t;

template <class To, class From>
SKIFF_INLINE To as(From bits) {
    return reinterpret_cast<To>(bits);
}

template <int DISTANCE, class Vector, int... LANE>
SKIFF_INLINE Vector swap_lanes(Vector vector, std::integer_sequence<int, LANE...>) {
    return __builtin_shufflevector(vector, vector, (LANE ^ DISTANCE)...);
}

// Kernels see the bytes or the 16-bit numbers in a word as a little-endian processor does, the first one lowest. On a
// big-endian one this moves them there, or back. What the elements are follows from the type of the pointer to them.
template <class Element, class Words>
SKIFF_INLINE Words first_lowest(Words words) {
    constexpr size_t size = sizeof(std::conditional_t<std::is_void_v<Element>, std::byte, Element>);
    if constexpr (!is_big_endian || size >= 4 || std::is_same_v<Words, F32>) {
        return words;
    } else if constexpr (std::is_integral_v<Words>) {
        return size == 1 ? __builtin_bswap32(words) : std::rotl(words, 16);
    } else {
        return as<Words>(swap_lanes<4 - size>(as<U8>(words), std::make_integer_sequence<int, vector_bytes>()));
    }
}

template <class Vector = F32, class Element>
SKIFF_INLINE Vector load(const Element* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return first_lowest<Element>(vector);
}

template <class Vector, class Element>
SKIFF_INLINE void store(Element* destination, Vector vector) {
    vector = first_lowest<Element>(vector);
    __builtin_memcpy(destination, &vector, sizeof vector);
}

// The first `count` lanes, or all if there are more. The others load as zeros.
SKIFF_INLINE F32 load_some(const float* source, int64_t count) {
    if (count >= lanes) [[likely]]
        return load(source);
    float part[lanes] = {};
    std::memcpy(part, source, count * sizeof(float));
    return load(part);
}

SKIFF_INLINE void store_some(float* destination, F32 vector, int64_t count) {
    if (count >= lanes) [[likely]]
        return store(destination, vector);
    float part[lanes];
    store(part, vector);
    std::memcpy(destination, part, count * sizeof(float));
}

SKIFF_INLINE F32 splat(float value) { return value - F32{}; }
template <class Element>
SKIFF_INLINE U32 splat_word(const Element* word) {
    return first_lowest<Element>(load_unaligned<uint32_t>(word)) + U32{};
}
SKIFF_INLINE F32 to_float(U32 signed_integers) { return __builtin_convertvector(as<I32>(signed_integers), F32); }

// Of each lane's low half.
SKIFF_INLINE F32 widen_f16(U32 half) {
    const U32 magnitude = half & 0x7fff;
    const U32 normal = (magnitude << 13) + (112u << 23), special = as<U32>(as<I32>(magnitude) >= 0x7c00) & 0x7f800000;
    const U32 subnormal = as<U32>(to_float(magnitude) * 0x1p-24f);
    return as<F32>((as<I32>(magnitude) < 0x400 ? subnormal : normal | special) | (half & 0x8000) << 16);
}

template <class Vector>
SKIFF_INLINE Vector larger(Vector a, Vector b) {
    return a > b ? a : b;
}

// Lane i takes lane i ^ DISTANCE.
template <int DISTANCE, class Vector>
SKIFF_INLINE Vector swap_lanes(Vector vector) {
    return swap_lanes<DISTANCE>(vector, std::make_integer_sequence<int, lanes>());
}

template <int DISTANCE = lanes / 2, class Vector>
SKIFF_INLINE auto sum_of_lanes(Vector vector) {
    if constexpr (DISTANCE == 0)
        return vector[0];
    else
        return sum_of_lanes<DISTANCE / 2>(vector + swap_lanes<DISTANCE>(vector));
}

template <int DISTANCE = lanes / 2, class Vector>
SKIFF_INLINE auto largest_lane(Vector vector) {
    if constexpr (DISTANCE == 0)
        return vector[0];
    else
        return largest_lane<DISTANCE / 2>(larger(vector, swap_lanes<DISTANCE>(vector)));
}

// For a word that is used several times. x86 compilers would load it again for each use, and wide loads are scarce.
SKIFF_INLINE U32 load_once(const std::byte* source) {
    U32 words = load<U32>(source);
#ifdef __x86_64__
    asm("" : "+v"(words));
#endif
    return words;
}

// Keeps a chain of sums in its order. GCC for x86 would first compute all its terms, and spill them.
template <class Vector>
SKIFF_INLINE Vector pin(Vector vector) {
#ifdef __x86_64__
    asm volatile("" : "+v"(vector));
#endif
    return vector;
}

SKIFF_INLINE U32 lane_numbers() {
    constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<U32>(numbers);
}

}  // namespace
}  // namespace skiff::cpu
