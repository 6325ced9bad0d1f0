// No intrinsics: the compiler maps these vectors to whatever the architecture's baseline has.
#define SKIFF_VECTOR_BYTES 16
#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 16;

template <class Element>
SKIFF_INLINE U32 load_widened(const void* source) {
    using Narrow [[gnu::vector_size(lanes * sizeof(Element))]] = Element;
    Narrow narrow;
    std::memcpy(&narrow, source, sizeof narrow);
    return __builtin_convertvector(narrow, U32);
}

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
SKIFF_INLINE F32 load_bf16(const void* source) { return as<F32>(load_widened<uint16_t>(source) << 16); }
SKIFF_INLINE U32 load_bytes(const void* source) { return load_widened<uint8_t>(source); }

SKIFF_INLINE F32 load_f16(const void* source) { return widen_f16(load_widened<uint16_t>(source)); }

SKIFF_INLINE void store_bytes(void* destination, U32 words) {
    for (int lane = 0; lane < lanes; lane++) static_cast<uint8_t*>(destination)[lane] = words[lane];
}

SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) {
    uint8_t bytes[vector_bytes];
    store(bytes, codes);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<U32>(bytes);
}

SKIFF_INLINE U32 gather(const uint32_t* words, const uint32_t* indices) {
    return U32{words[indices[0]], words[indices[1]], words[indices[2]], words[indices[3]]};
}

SKIFF_INLINE U32 multiply_pairs(U32 a, U32 b) {
    const auto high = [](U32 pair) { return as<U32>(as<I32>(pair) >> 16); };
    return high(a << 16) * high(b << 16) + high(a) * high(b);
}

SKIFF_INLINE U16 multiply_bytes(U32 codes, U32 bytes) {
    const auto high = [](U16 pair) { return as<U16>(as<I16>(pair) >> 8); };
    return (as<U16>(codes) & 255) * high(as<U16>(bytes) << 8) + (as<U16>(codes) >> 8) * high(as<U16>(bytes));
}

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/kernels/routines.h"

namespace skiff::cpu {
extern const Routines portable_routines = routines;
}
