// Attention whose result is multiplied by the sigmoid of a gate. In attn_q each head has its query, then its gate.
#pragma once

#include "layers/attention.h"

namespace skiff {

// From the projections of x to the output projection.
Value gated_attention(ModelBuilder& model, const std::string& prefix, const Value& x,
                      const AttentionSettings& settings);

// For a family that attends in its own way, and then calls sigmoid_gate(). Queries and keys have their norm and rope.
struct GatedHeads {
    Heads heads;
    Value gates;  // [tokens, heads, value_size]
};
GatedHeads project_gated_heads(ModelBuilder& model, const std::string& prefix, const Value& x,
                               const AttentionSettings& settings);

}  // namespace skiff
