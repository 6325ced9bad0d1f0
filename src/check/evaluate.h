// The meaning of each op, in f64. It shares no code with the decompositions or with any kernel.
#pragma once

#include "check/problem.h"

namespace skiff::checks {

// The real rows of each of a graph's outputs.
using Outputs = std::vector<std::vector<float>>;

// By launch. Only the final values are rounded to f32, besides what an op's definition rounds.
Result<std::vector<Outputs>> evaluate(const Problem& problem);

}  // namespace skiff::checks
