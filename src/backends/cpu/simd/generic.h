// The rest of the vector layer in plain vector expressions. A target takes those for which it has no instruction.
#pragma once

#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {
namespace generic {

template <class Element>
SKIFF_INLINE U32 load_widened(const void* source) {
    using Narrow [[gnu::vector_size(lanes * sizeof(Element))]] = Element;
    Narrow narrow;
    std::memcpy(&narrow, source, sizeof narrow);
    if constexpr (is_big_endian && sizeof(Element) == 2) narrow = narrow << 8 | narrow >> 8;
    return __builtin_convertvector(narrow, U32);
}

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
SKIFF_INLINE F32 load_f16(const void* source) { return widen_f16(load_widened<uint16_t>(source)); }
SKIFF_INLINE F32 load_bf16(const void* source) { return as<F32>(load_widened<uint16_t>(source) << 16); }
SKIFF_INLINE U32 load_bytes(const void* source) { return load_widened<uint8_t>(source); }

SKIFF_INLINE void store_bytes(void* destination, U32 words) {
    using Narrow [[gnu::vector_size(lanes)]] = uint8_t;
    const auto narrow = __builtin_convertvector(words, Narrow);
    std::memcpy(destination, &narrow, sizeof narrow);
}

SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) {
    uint8_t bytes[vector_bytes];
    store(bytes, codes);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<U32>(bytes);
}

SKIFF_INLINE U32 gather(const uint32_t* words, const uint32_t* indices) {
    U32 found = {};
    SKIFF_UNROLL
    for (int lane = 0; lane < lanes; lane++) found[lane] = words[indices[lane]];
    return found;
}

SKIFF_INLINE U32 high_half(U32 pair) { return as<U32>(as<I32>(pair) >> 16); }
SKIFF_INLINE U32 multiply_pairs(U32 a, U32 b) {
    return high_half(a << 16) * high_half(b << 16) + high_half(a) * high_half(b);
}

SKIFF_INLINE U16 high_byte(U16 pair) { return as<U16>(as<I16>(pair) >> 8); }
SKIFF_INLINE U16 multiply_bytes(U32 codes, U32 bytes) {
    return (as<U16>(codes) & 255) * high_byte(as<U16>(bytes) << 8) + (as<U16>(codes) >> 8) * high_byte(as<U16>(bytes));
}
SKIFF_INLINE U16 multiply_signed_bytes(U32 a, U32 b) {
    return high_byte(as<U16>(a) << 8) * high_byte(as<U16>(b) << 8) + high_byte(as<U16>(a)) * high_byte(as<U16>(b));
}

}  // namespace generic
}  // namespace
}  // namespace skiff::cpu
