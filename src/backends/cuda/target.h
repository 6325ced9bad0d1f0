#pragma once

#include <cstdint>

namespace skiff::cuda {

// What kernels are chosen and compiled for. It needs no GPU, so tests can make up any.
struct Target {
    int architecture;  // of the GPU, as in sm_90
    int features;      // the architecture whose instructions the kernels use: the same, or an older one
    int multiprocessors;
    int64_t shared_bytes;  // the most that one block can have
    bool reference_attention = false;
    bool reference_kernels = false;
    bool deterministic = false;
    int64_t static_shared_bytes = 0;  // which a block has beyond shared_bytes

    bool has_tuned_products() const { return features >= 80 && !reference_kernels; }
    bool has_tuned_attention() const { return features >= 80 && !reference_attention; }
    bool has_bulk_copy() const { return features >= 90; }
    bool has_dependent_launch() const { return features >= 90; }
    bool has_wgmma() const { return features == 90 && architecture == 90; }

    // The most for each of two blocks on one multiprocessor; the system takes 1 KiB a block.
    int64_t half_shared_bytes() const { return (shared_bytes - static_shared_bytes - 1024) / 2; }

    // What is left for a kernel with so much static shared memory.
    Target beside_static(int64_t bytes) const {
        Target rest = *this;
        rest.shared_bytes -= bytes, rest.static_shared_bytes += bytes;
        return rest;
    }
};

}  // namespace skiff::cuda
