// What a worker checks, beyond types, before its device sees a client's tensor or graph.
#pragma once

#include "device/device.h"
#include "graph/graph.h"

namespace skiff::remote {

// The device's layout if the type suits the use, and otherwise the plain one.
Layout checked_layout(const Device& device, TensorType type, Use use);

enum class Contents { weight, pages, any };

// Fails for a layout that the device does not give to such contents, and for a size that no memory could hold.
Result<int64_t> checked_bytes(const Device& device, const TensorType& type, const Bounds& bounds,
                              Contents contents = Contents::any);

Status check_graph(const Device& device, const Graph& graph, const Bounds& bounds);

// By input: whether a node changes it in place.
std::vector<bool> written_inputs(const Graph& graph);

}  // namespace skiff::remote
