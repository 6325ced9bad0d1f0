// ggml's ops, said in Skiff's.
#pragma once

#include "ggml_rpc/segment.h"

namespace skiff::ggml_rpc {

struct Lowering {
    std::string_view op;
    int sources;  // the first ones, which must be there; no source is empty
    // Errors may also be left in the builder's graph.
    Status (*lower)(SegmentBuilder& builder, const ClientNode& node);
};

std::span<const Lowering> row_lowerings();
std::span<const Lowering> product_lowerings();
std::span<const Lowering> attention_lowerings();

// Some ops become one of Skiff's for each index of their slowest axis.
inline Status expect_few_slices(const Tensor& tensor) {
    constexpr int64_t max_slices = 256;
    if (tensor.sizes[3] <= max_slices) return {};
    return fail("the last axis of {} is above the limit of {}", to_string(tensor), max_slices);
}

}  // namespace skiff::ggml_rpc
