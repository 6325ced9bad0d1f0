// Causal self-attention over the paged cache.
#pragma once

#include <optional>
#include <string>

#include "layers/basic.h"
#include "layers/rotary.h"

namespace skiff {

struct AttentionSettings {
    int64_t heads = 1;
    int64_t key_value_heads = 1;
    int64_t key_size = 1;
    int64_t value_size = 1;

    Bias bias = Bias::if_present;
    std::optional<float> head_norm_epsilon;  // if each head of queries and keys has an RMS norm
    std::optional<Rotary> rotary;
    int64_t window = 0;  // 0: all earlier tokens
};

// The sizes. The rest is the family's to set.
AttentionSettings read_attention_sizes(ModelBuilder& model, int64_t width);

// From the projections of x to the output projection. Q, K and V are three tensors or the rows of one.
Value self_attention(ModelBuilder& model, const std::string& prefix, const Value& x, const AttentionSettings& settings);

}  // namespace skiff
