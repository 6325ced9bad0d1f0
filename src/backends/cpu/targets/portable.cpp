// No intrinsics: the compiler maps these vectors to whatever the architecture's baseline has.
#define SKIFF_VECTOR_BYTES 16
#include "backends/cpu/simd/generic.h"

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 16;

using namespace generic;

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/kernels/routines.h"

namespace skiff::cpu {
extern const Routines portable_routines = routines;
}
