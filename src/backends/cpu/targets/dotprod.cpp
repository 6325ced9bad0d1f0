// As on Apple's M1, Graviton 2 and the Raspberry Pi 5.
#include "backends/cpu/simd/prelude.h"

#ifdef __AARCH64EL__
SKIFF_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#define SKIFF_DOTPROD
#include "backends/cpu/simd/neon.h"

// After the layer that they use.
#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines dotprod_routines = routines;
}
#endif
