#pragma once

#include "graph/graph.h"

namespace skiff {

// Applies a node of one graph in another. `values` holds what stands for each value of the first, by its id, and gains
// the node's outputs.
inline void replay(const Node& node, Graph& graph, std::vector<Value>& values) {
    std::vector<Value> inputs = node.inputs;
    for (Value& input : inputs)
        if (input) input = values[input.id];
    const std::vector<Value> outputs = graph.apply_all(node.op, std::move(inputs));
    for (size_t i = 0; i < outputs.size(); i++) values[node.outputs[i].id] = outputs[i];
}

}  // namespace skiff
