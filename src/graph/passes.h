// Rewrites that fit a graph to a device. Inputs and outputs keep their values.
#pragma once

#include <functional>

#include "graph/graph.h"

namespace skiff {

// Whether the device has a kernel for the node.
using Claims = std::function<bool(const Node&)>;

// Merges neighbouring nodes wherever the device claims the result, and drops nodes that nothing needs.
void fuse(Graph& graph, const Claims& claims);

// Replaces each composite that the device does not claim with primitives.
void decompose(Graph& graph, const Claims& claims);

// Adds the primitives that make up a composite, and gives the last one's result. Absent for any other op.
Value expand(Graph& graph, const Node& node);

// Of operand 0 as its x, and if it is gated operand 1 as its up.
Expression formula_of(const op::Activation& activation, bool is_gated);

}  // namespace skiff
