// Those whose registers have 256 bits or more.
#include "backends/cpu/simd/prelude.h"

#ifdef SKIFF_RISCV_VECTORS
SKIFF_BEGIN_TARGET("arch=+v,+zvl256b")
#define SKIFF_REGISTER_GROUP 1
#include "backends/cpu/simd/rvv.h"

// After the layer that they use.
#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines rvv256_routines = routines;
}
#endif
