#include "backends/cpu/simd/prelude.h"

#ifdef __x86_64__
SKIFF_BEGIN_TARGET("avx2,fma,f16c")
#include "backends/cpu/simd/avx2.h"

namespace skiff::cpu {
namespace {

SKIFF_INLINE U16 multiply_bytes(U32 codes, U32 bytes) {
    return as<U16>(_mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(bytes)));
}
SKIFF_INLINE U16 multiply_signed_bytes(U32 a, U32 b) {
    return multiply_bytes(as<U32>(_mm256_abs_epi8(as<__m256i>(a))),
                          as<U32>(_mm256_sign_epi8(as<__m256i>(b), as<__m256i>(a))));
}

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines avx2_routines = routines;
}
#endif
