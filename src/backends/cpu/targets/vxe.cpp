// IBM's z14 and later. The intrinsics would need a flag for the whole file, so a few instructions are written out.
#include "backends/cpu/simd/prelude.h"

#ifdef __s390x__
SKIFF_BEGIN_TARGET("arch=z14")
#define SKIFF_VECTOR_BYTES 16
#include "backends/cpu/simd/generic.h"

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 32;

using generic::load_f16, generic::load_bf16, generic::load_bytes, generic::store_bytes, generic::gather;

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
    F32 result;
    asm("vfmasb %v0, %v1, %v2, %v3" : "=v"(result) : "v"(a), "v"(b), "v"(c));
    return result;
}

SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) {
    U8 entries;
    U32 found;
    __builtin_memcpy(&entries, table, sizeof entries);
    asm("vperm %v0, %v1, %v1, %v2" : "=v"(found) : "v"(entries), "v"(codes));
    return found;
}

// Both multiply the even elements, then add the products of the odd ones.
SKIFF_INLINE U32 multiply_pairs(U32 a, U32 b) {
    U32 sums;
    asm("vmeh %v0, %v1, %v2\n vmaoh %v0, %v1, %v2, %v0" : "=&v"(sums) : "v"(a), "v"(b));
    return sums;
}
SKIFF_INLINE U16 multiply_signed_bytes(U32 a, U32 b) {
    U16 sums;
    asm("vmeb %v0, %v1, %v2\n vmaob %v0, %v1, %v2, %v0" : "=&v"(sums) : "v"(a), "v"(b));
    return sums;
}
// Codes that cannot overflow are below 128.
SKIFF_INLINE U16 multiply_bytes(U32 codes, U32 bytes) { return multiply_signed_bytes(codes, bytes); }

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines vxe_routines = routines;
}
#endif
