// Hyper-connections: the residual is several streams, [tokens, streams, width]. A layer reads a mix of them, and its
// result is added to each with a weight that depends on the token.
#pragma once

#include "layers/basic.h"

namespace skiff {

// Each stream starts as a copy of x[tokens, width].
Value open_streams(ModelBuilder& model, const Value& x);
// As output_rows().
Value output_streams(ModelBuilder& model, const Value& streams);
// An RMS norm of each stream, with weights of its own.
Value norm_streams(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon);

struct HyperConnection {
    Value input;  // the layer's: [tokens, width]
    Value streams, writes, carries;

    // The streams after a layer that gave `result`.
    Value close(Graph& graph, const Value& result) const {
        return graph.apply(op::HyperUpdate{}, {result, streams, writes, carries});
    }
};

// DeepSeek's kind, in which a doubly stochastic matrix also mixes the streams. `name` is as "blk.0.hc_attn".
HyperConnection connect_by_sinkhorn(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon);
Value join_by_weights(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon);

// Qwen's kind, in which each element of the normalized streams has a gate. The input needs no further norm.
HyperConnection connect_by_gates(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon);
Value join_by_gates(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon);

}  // namespace skiff
