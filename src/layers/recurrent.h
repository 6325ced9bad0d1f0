// The layers that mix tokens through a state of fixed size: Mamba 1 and 2, and Gated Delta Net.
#pragma once

#include "layers/basic.h"

namespace skiff {

struct RecurrentSettings {
    int64_t taps = 2;
    int64_t inner_width = 1;  // of all heads' values together
    int64_t key_size = 1;
    int64_t heads = 1;  // for Mamba 1, the rank of the steps' projection
    int64_t groups = 1;
    float epsilon = 0;
};

RecurrentSettings read_recurrent(ModelBuilder& model);

// Each goes from the projections of x to the output projection.
Value mamba(ModelBuilder& model, const std::string& prefix, const Value& x, const RecurrentSettings& settings);
Value mamba2(ModelBuilder& model, const std::string& prefix, const Value& x, const RecurrentSettings& settings);

struct DeltaNetOptions {
    bool cycle_groups = true;  // value head h has key head h % groups, rather than h / (heads / groups)
    enum OutputGate { silu, sigmoid } output_gate = silu;
};
Value gated_delta_net(ModelBuilder& model, const std::string& prefix, const Value& x, const RecurrentSettings& settings,
                      const DeltaNetOptions& options = {});

// In a hybrid model, whether the block has a recurrent layer in place of attention.
bool is_recurrent_block(ModelBuilder& model, int64_t block);

}  // namespace skiff
