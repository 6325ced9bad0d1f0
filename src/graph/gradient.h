// Reverse-mode differentiation of a graph whose sizes are all constants.
#pragma once

#include "graph/arrays/array.h"

namespace skiff {

// Adds the nodes that give the derivative of the sum of result * seed by each of `wanted`, which are f32. A composite
// is computed again from its inputs, so nothing within it is kept. An op on the way that has no gradient is an error.
std::vector<arrays::Array> gradients(const arrays::Array& result, const arrays::Array& seed,
                                     std::span<const arrays::Array> wanted);

}  // namespace skiff
