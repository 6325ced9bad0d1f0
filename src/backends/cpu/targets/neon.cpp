// Every 64-bit Arm processor.
#include "backends/cpu/simd/prelude.h"

#ifdef __AARCH64EL__
SKIFF_BEGIN_TARGET("+simd")

#include "backends/cpu/simd/neon.h"

// After the layer that they use.
#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines neon_routines = routines;
}
#endif
