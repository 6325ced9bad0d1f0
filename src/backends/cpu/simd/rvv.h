// The vector layer on RISC-V's vectors. Clang maps plain vector expressions to them, in groups of registers if need be.
#pragma once

#define SKIFF_VECTOR_BYTES 32
#include "backends/cpu/simd/generic.h"

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 32 / SKIFF_REGISTER_GROUP;

using generic::load_f16, generic::load_bf16, generic::load_bytes, generic::store_bytes, generic::multiply_pairs,
    generic::multiply_bytes, generic::multiply_signed_bytes, generic::gather;

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return __builtin_elementwise_fma(a, b, c); }

// Intrinsics take vectors without a size, which reach sized ones only through memory.
SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) {
    U8 entries = {}, found;
    __builtin_memcpy(&entries, table, 16);
    asm("vsetvli zero, %3, e8, m%4, ta, ma\n vrgather.vv %0, %1, %2"
        : "=&vr"(found)
        : "vr"(entries), "vr"(as<U8>(codes)), "r"(long{vector_bytes}), "i"(SKIFF_REGISTER_GROUP)
        : "vl", "vtype");
    return as<U32>(found);
}

}  // namespace
}  // namespace skiff::cpu
