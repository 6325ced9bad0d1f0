// Finds the parts of a model whose tensors can be split among devices.
#pragma once

#include "graph/model_graph.h"

namespace skiff {

constexpr int undivided = -1;

// A region opens with products whose weights are cut by rows, goes through ops that treat each head or column by
// itself, and closes with products whose weights are cut by columns. Those give terms of the whole result.
//
// Each of its tensors has one divided axis, and a device takes the same fraction of each.
struct Region {
    int64_t units;         // the most equal parts that all of those axes fall into
    int64_t columns;       // of a closing weight
    int64_t weight_bytes;  // of all that are divided
};

struct RegionNode {
    size_t region;
    std::vector<int> input_axes;  // by slot
    // A divided result stays in parts, and so does a term that the next node only weighs.
    enum Gives { parts, terms, sum } gives;
    int output_axis = undivided;
};

struct Regions {
    std::vector<Region> regions;
    std::vector<std::optional<RegionNode>> nodes;
};

// `may_split` is by node.
Regions find_regions(const ModelGraph& model, const std::vector<bool>& may_split);

}  // namespace skiff
