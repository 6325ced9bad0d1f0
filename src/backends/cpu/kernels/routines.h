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

// As multiply_token() does.
inline uint32_t read(const std::byte* bytes, int64_t count) {
    constexpr int step = 256;
    const int64_t streams = streaming.token_streams, share = count / streams, lookahead = streaming.token_lookahead;
    U32 sums = {};
    for (const std::byte* end = bytes + share; bytes < end; bytes += step) {
        for (int64_t stream = 0; stream < streams; stream++) {
            prefetch_ahead<step>(bytes + stream * share, lookahead);
            for (int at = 0; at < step; at += vector_bytes) sums += load<U32>(bytes + stream * share + at);
        }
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
