// As on the A64FX.
#include "backends/cpu/simd/prelude.h"

#ifdef __AARCH64EL__
SKIFF_BEGIN_TARGET("arch=armv8.2-a+sve")
#define SKIFF_VECTOR_BYTES 64
#include "backends/cpu/simd/sve.h"

// After the layer that they use.
#include "backends/cpu/kernels/routines.h"
SKIFF_END_TARGET

namespace skiff::cpu {
extern const Routines sve512_routines = routines;
}
#endif
