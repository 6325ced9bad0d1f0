// Which device runs each node of a model, and so holds each weight and each plane of the cache.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "graph/model_graph.h"
#include "runtime/offloaded_block.h"

namespace skiff {

constexpr int any_device = -1;

// Devices are numbered from 0.
struct Placement {
    std::vector<int> nodes;                // any_device for a view, which is made wherever it is read
    std::vector<std::vector<bool>> holds;  // by device, then by input

    // Where tensors or experts are split, devices that do not need each other's results work at once.
    bool side_by_side = false;
    std::vector<int> joined;      // the devices of a Collective
    std::set<size_t> joint_sums;  // the nodes that it stands in for, which add a term from each of those
    std::vector<OffloadedBlock> offloaded;

    int devices() const { return static_cast<int>(holds.size()); }
    bool uses(int device) const;
    int gpu_of(const OffloadedBlock& block) const { return nodes[block.route_node]; }
    // The fewest tokens in a step that streams experts, if any does.
    std::optional<int64_t> least_streamed_tokens() const;
};

struct RewrittenModel {
    ModelGraph model;
    Placement placement;
};

// Of the cache: pages or slots.
bool is_plane(const InputSource& source);

// `wishes` has a device or any_device for each node. A node without a wish stays where the one before it ran. A plane
// lies with the first node that touches it, and draws all later ones there; a weight lies with each of its readers.
Result<Placement> place_nodes(const ModelGraph& model, std::span<const int> wishes, int devices);

}  // namespace skiff
