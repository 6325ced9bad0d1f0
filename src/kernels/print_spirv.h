// Prints a program as SPIR-V 1.5, for Vulkan 1.2 with buffer device addresses and 64-bit integers.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/lower.h"

namespace skiff {

struct SpirvFeatures {
    kl::NativeOps native;
    bool half_stores = false;     // storageBuffer16BitAccess; without it, two atomics write half a word
    bool keeps_specials = false;  // shaderSignedZeroInfNanPreserveFloat32
    int most_pushed_addresses = 16;
    // M, N and K of the device's cooperative matrices, each a divisor of tile_size. Needed by programs with tiles.
    std::array<int, 3> matrix_shape = {};
};

// The entry point is "main". The push constants are the buffers' addresses, or if there are more than
// most_pushed_addresses, the address of an array of them.
std::vector<uint32_t> print_spirv(const kl::Program& program, const SpirvFeatures& features);

}  // namespace skiff
