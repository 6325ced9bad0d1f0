#include "backends/cpu/simd/prelude.h"

#ifdef __x86_64__
SKIFF_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define SKIFF_BYTE_DOT
#include "backends/cpu/simd/avx512.h"

// After the layer that they use.
#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines avx512_routines = routines;
}
#endif
