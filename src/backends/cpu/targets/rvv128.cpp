// Every processor with the V extension.
#include "backends/cpu/simd/prelude.h"

#ifdef SKIFF_RISCV_VECTORS
SKIFF_BEGIN_TARGET("arch=+v")
#define SKIFF_REGISTER_GROUP 2
#include "backends/cpu/simd/rvv.h"

// After the layer that they use.
#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines rvv128_routines = routines;
}
#endif
