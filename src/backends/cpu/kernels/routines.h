// All kernels, for the vector layer that the includer has defined.
#pragma once

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/latent.h"
#include "backends/cpu/kernels/products.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/sparse.h"

namespace skiff::cpu {
namespace {

inline uint32_t read(const std::byte* bytes, int64_t count) {
    constexpr int step = 256;
    U32 sums = {};
    for (const std::byte* end = bytes + count; bytes < end; bytes += step) {
        prefetch_ahead<step>(bytes, stream_lookahead);
        for (int at = 0; at < step; at += vector_bytes) sums += load<U32>(bytes + at);
    }
    return sum_of_lanes(sums);
}

constexpr Routines routines = {.panel_rows = panel_rows,
                               .weight_product = weight_product,
                               .key_product = key_product,
                               .value_sum = value_sum,
                               .latent_sum = latent_sum,
                               .exponentiate = exponentiate,
                               .convolve = convolve,
                               .scan = scan,
                               .finish = finish,
                               .normalize = normalize,
                               .rotate = rotate,
                               .read = read,
                               .sparse = sparse_routines};

}  // namespace
}  // namespace skiff::cpu
