// Mixtures of experts: feed-forward networks of which a router picks a few for each token.
#pragma once

#include "layers/basic.h"

namespace skiff {

struct ExpertSettings {
    int64_t count = 1;
    int64_t hidden_width = 1;
    op::Route route = {.used = 1};
    op::Activation activation = {op::Activation::silu};

    int64_t shared_width = 0;  // of the network that every token meets; 0: there is none
    op::Activation shared_activation = {op::Activation::silu};
};

// The family's way of routing, for files that do not state theirs.
struct RoutingDefaults {
    op::Route::Scoring scoring = op::Route::softmax;
    bool normalize = true;
};

// The sizes and the routing. Activations are the family's to set.
ExpertSettings read_experts(ModelBuilder& model, RoutingDefaults defaults = {});

// The block's whole mixture for x: router, routed experts and shared ones. If `residual` is given, it is added, at
// less cost than a later addition.
Value mixture_of_experts(ModelBuilder& model, const std::string& prefix, const Value& x, const ExpertSettings& settings,
                         const Value& residual = {});

// The routed experts alone, for a family that computes the router's logits in its own way.
//
// Where the block has them, it uses a selection bias (exp_probs_b), a scale for each expert (ffn_down_exps.scale), and
// a table of each token's experts (ffn_gate_tid2eid), for which x must still have a row for every token. Gate and up
// are two tensors or one, with or without biases.
Value routed_experts(ModelBuilder& model, const std::string& prefix, const Value& x, const Value& logits,
                     const ExpertSettings& settings);

}  // namespace skiff
