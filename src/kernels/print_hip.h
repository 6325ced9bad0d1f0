// Prints the kernel language as HIP that needs neither headers nor ROCm's device libraries: only Clang's built-ins.
#pragma once

#include <string>
#include <string_view>

#include "kernels/program.h"

namespace skiff {

// What an AMD GPU's instruction set offers.
struct HipFeatures {
    enum Dot { no_dot, signed_dot, mixed_dot } dot = no_dot;
    enum Matrices { no_matrices, mfma, wmma_gfx11, wmma_gfx12 } matrices = no_matrices;
    int wave_size = 32;
};

// For a name such as "gfx90a". One that is newer than Skiff gets what all have.
HipFeatures hip_features(std::string_view architecture);

// One `extern "C"` kernel, skiff_ and the program's name, whose parameters are the program's buffers as pointers.
std::string print_hip(const kl::Program& program, const HipFeatures& features);

}  // namespace skiff
