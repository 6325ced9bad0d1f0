#pragma once

#include "device/device.h"
#include "graph/graph.h"

namespace skiff {

// Whether attention reads a quantized plane that the device has no layout for. Kernels for plain planes take no
// others, so all planes of keys and values then stay plain.
bool needs_plain_caches(const Device& device, const Graph& graph);

// The device's layout for a convolution's filters, if it has kernels for all that reads them so. Otherwise plain.
Layout filters_layout_in(const Device& device, const Graph& graph, const Value& filters, const Bounds& bounds);

// Fuses and decomposes the graph to suit the device, chooses kernels and plans memory. It touches no device memory.
// An op that the device cannot run is an error: work never moves elsewhere.
Result<Schedule> make_schedule(const Device& device, Graph graph, const Bounds& bounds);

// These two also serve a Remote, which makes its schedules itself.
Result<int64_t> measure_workspace(const Device& device, const Graph& graph, const Bounds& bounds);
Result<std::unique_ptr<Plan>> compile(Device& device, const Graph& graph, const Bounds& bounds);

}  // namespace skiff
