// For APIs without 64-bit integers.
#pragma once

#include "kernels/program.h"

namespace skiff::kl {

// Computes each Index exactly as two U32, and leaves out what no result depends on. That is most high words: a position
// in a buffer keeps only its low one, which reaches 16 GiB, and many values are known to be small from the size of the
// largest launch. store_half gets its position's high word as a third operand.
Program narrow(Program program, const std::array<uint32_t, 3>& most_workgroups);

}  // namespace skiff::kl
