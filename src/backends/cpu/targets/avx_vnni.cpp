#include "backends/cpu/simd/prelude.h"

#ifdef __x86_64__
SKIFF_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "backends/cpu/simd/avx2.h"

#define SKIFF_BYTE_DOT

namespace skiff::cpu {
namespace {

SKIFF_INLINE U32 dot_bytes(U32 sum, U32 codes, U32 bytes) {
    return as<U32>(_mm256_dpbusd_avx_epi32(as<__m256i>(sum), as<__m256i>(codes), as<__m256i>(bytes)));
}

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines avx_vnni_routines = routines;
}
#endif
