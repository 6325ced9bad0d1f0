// Rewrites a model so that several devices work on each layer at once.
#pragma once

#include "runtime/placement.h"

namespace skiff {

struct TensorSplit {
    struct Share {
        int device;
        double fraction;  // above 0; together they are 1
    };
    std::vector<Share> shares;
    std::vector<int> homes;       // by node: where it runs unless it is split or repeated
    std::vector<bool> is_pinned;  // by node: it runs at home in any case
    int devices;
    bool is_joined = false;  // the devices that have shares are a Collective
};

struct SplitModel : RewrittenModel {
    std::vector<std::vector<bool>> has_part;  // by device, then by node of the whole model
};

// Each device gets some heads of attention with their cache, and some rows of feed-forward layers and of each expert.
// Light nodes, such as norms and routers, are repeated wherever their result is needed, so that only the terms of sums
// cross between devices. No weight is read.
Result<SplitModel> split_tensors(const ModelGraph& model, const TensorSplit& split);

}  // namespace skiff
