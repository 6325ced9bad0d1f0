// Rewrites a model whose experts lie in the host's memory, so that the GPUs do much of their work.
#pragma once

#include "runtime/placement.h"

namespace skiff {

struct ExpertOffload {
    struct Help {
        int64_t hot_experts = 0;  // of each block
        bool streams = false;

        bool is_any() const { return hot_experts > 0 || streams; }
    };
    std::vector<Help> help;   // by device
    std::vector<int> wishes;  // by node, as for place_nodes()
    int host;
};

// A router, and the nodes that work with its choice: from the first product with an expert to their weighted sum.
struct ExpertChain {
    size_t route_node;
    std::vector<size_t> nodes;
    std::vector<OffloadedBlock::Tensor> tensors;  // with only their `whole` and `half`
    size_t second_half;                           // among `nodes`
    int64_t experts;
};

// Those whose results, but for the sum, and whose weights nothing else reads.
std::vector<ExpertChain> find_expert_chains(const ModelGraph& model);
// Whether all of its products run on the host, and its router elsewhere.
bool is_offloaded(const ExpertChain& chain, const ModelGraph& model, const Placement& placement, int host);

// No weight is read.
Result<RewrittenModel> offload_experts(const ModelGraph& model, const ExpertOffload& offload);

}  // namespace skiff
