// A traced model as the placement flags see it: an input, numbered blocks and an output, made of named tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "runtime/placement.h"

namespace skiff {

// Where the layers go. The output is the layer after the last block.
struct LayerPlan {
    std::vector<int> devices;           // by layer
    std::vector<bool> experts_on_host;  // by layer
    int host = any_device;              // the CPU, which must be known if it gets anything
    bool input_on_host = false;         // even if nothing else is there
    std::vector<int> overrides;         // the device of each TensorOverride
};

class ModelLayers {
public:
    ModelLayers(const ModelGraph& model, std::span<const TensorOverride> overrides);

    int64_t count() const { return blocks_ + 1; }
    bool has_experts() const;
    bool matches_any_tensor(size_t override_index) const;

    std::vector<int> wishes(const LayerPlan& plan) const;  // for place_nodes()
    std::vector<bool> overridden_nodes() const;
    // "the input, blocks 0-11, parts of blocks 12-15". `has_part` is by node, and empty unless tensors are split.
    std::string describe(const LayerPlan& plan, const Placement& placement, int device,
                         const std::vector<bool>& has_part) const;

private:
    static constexpr int64_t input_layer = -1;

    struct Work {
        std::optional<int64_t> layer;  // none if no tensor ties the node to one
        bool uses_experts = false;
        std::optional<size_t> override_index;  // that of its largest weight that has one
    };

    std::vector<Work> nodes_;
    std::vector<bool> matched_;  // by override
    int64_t blocks_ = 0;
};

}  // namespace skiff
