// WebAssembly's 128-bit vectors. They have no fused multiply-add and no product of bytes within a lane.
#include "backends/cpu/simd/prelude.h"

#ifdef __wasm_simd128__
#include <wasm_simd128.h>

#define SKIFF_VECTOR_BYTES 16
#include "backends/cpu/simd/generic.h"

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 16;  // of x86, which has the fewest

using generic::multiply_add, generic::gather, generic::multiply_bytes, generic::multiply_signed_bytes;

SKIFF_INLINE F32 load_f16(const void* source) { return widen_f16(as<U32>(wasm_u32x4_load16x4(source))); }
SKIFF_INLINE F32 load_bf16(const void* source) { return as<F32>(as<U32>(wasm_u32x4_load16x4(source)) << 16); }
SKIFF_INLINE U32 load_bytes(const void* source) {
    return as<U32>(wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(source))));
}

SKIFF_INLINE U32 shuffle_bytes(U32 bytes, U32 indices) {
    return as<U32>(wasm_i8x16_swizzle(as<v128_t>(bytes), as<v128_t>(indices)));
}
SKIFF_INLINE void store_bytes(void* destination, U32 words) {
    store_unaligned(destination, shuffle_bytes(words, U32{} + 0x0c080400)[0]);
}
SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) { return shuffle_bytes(load<U32>(table), codes); }

SKIFF_INLINE U32 multiply_pairs(U32 a, U32 b) { return as<U32>(wasm_i32x4_dot_i16x8(as<v128_t>(a), as<v128_t>(b))); }

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/kernels/routines.h"

namespace skiff::cpu {
extern const Routines wasm_routines = routines;
}
#endif
