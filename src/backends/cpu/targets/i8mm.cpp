// As on Apple's M2, Graviton 4 and Grace, where SVE is absent or no wider than NEON.
#include "backends/cpu/simd/prelude.h"

#ifdef __AARCH64EL__
SKIFF_BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
#define SKIFF_DOTPROD
#define SKIFF_I8MM
#include "backends/cpu/simd/neon.h"

// After the layer that they use.
#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines i8mm_routines = routines;
}
#endif
