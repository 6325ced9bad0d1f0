// Chooses the kernels for a node: hand-written ones on their layouts, and the portable ones otherwise.
#pragma once

#include "backends/cuda/launch.h"

namespace skiff::cuda {

std::optional<Kernel> select_kernel(const Node& node, const Bounds& bounds, const Target& target);

// What a step's kernel consists of, in order.
Result<std::vector<Launch>> launches_of(const Step& step, const Bounds& bounds, const Target& target);

// Parts of select_kernel(). Their bodies are vectors of Launch.
std::optional<Kernel> select_product(const Node& node, const Bounds& bounds, const Target& target);
Kernel select_gather(const Node& node, const Bounds& bounds);
std::optional<Kernel> select_route(const Node& node, const Bounds& bounds);
std::optional<Kernel> select_convolution(const Node& node, const Target& target);
Kernel select_cache_write(const Node& node, const Bounds& bounds);  // also for PrepareAttention
std::optional<Kernel> select_attention(const Node& node, const Bounds& bounds, const Target& target);

}  // namespace skiff::cuda
