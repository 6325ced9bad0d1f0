// For APIs whose own instructions promise less than the kernel language does.
#pragma once

#include "kernels/program.h"

namespace skiff::kl {

// What a device has. The rest is built from other instructions.
struct NativeOps {
    bool exact_division = false;  // and square root; without it, fma must be fused
    bool nearest_f16 = false;     // pack_f16, with subnormals, rounded to nearest even
    bool integer_dot = false;
    bool index_division = true;  // of an Index by a constant
};

// The result has no round, tanh, sin or cos. Its log may be off by 2^-21, sin and cos near their zeros by 2^-30, and
// what is not native by a few ulp.
Program lower(Program program, const NativeOps& native);

}  // namespace skiff::kl
