// The values that the f64 evaluator works on.
#pragma once

#include <list>
#include <unordered_map>

#include "graph/ops.h"

namespace skiff::checks {

using Values = std::vector<double>;

// Only the slots that were written, so that a vast cache costs nothing.
struct Cache {
    std::unordered_map<int64_t, const float*> rows;
    std::list<std::vector<float>> written;
};

struct Tensor {
    std::vector<int64_t> shape;
    Values values;                      // integers too
    const std::byte* stored = nullptr;  // in their place for a matrix, which is decoded a row at a time
    Cache* cache = nullptr;

    int64_t width() const { return shape.back(); }
    int64_t index(int64_t at) const { return static_cast<int64_t>(values[at]); }
};

// One node's inputs and outputs. The outputs have their shapes, and start as zeros.
class NodeTensors {
public:
    NodeTensors(const Node& node, std::vector<Tensor>& tensors) : node_(node), tensors_(tensors) {}

    Inputs inputs() const { return node_.inputs; }
    bool has(int slot) const { return static_cast<bool>(node_.inputs[slot]); }
    const Tensor& in(int slot) const { return tensors_[node_.inputs[slot].id]; }
    Tensor& out(int output = 0) const { return tensors_[node_.outputs[output].id]; }
    double element_or(int slot, int64_t at, double absent) const { return has(slot) ? in(slot).values[at] : absent; }
    Values matrix_rows(int slot, int64_t first, int64_t count) const;

protected:
    const Node& node_;
    std::vector<Tensor>& tensors_;
};

}  // namespace skiff::checks
