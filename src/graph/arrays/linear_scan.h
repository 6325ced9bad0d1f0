// The gradient of LinearScan, made of further scans.
#pragma once

#include "graph/arrays/array.h"

namespace skiff::arrays {

// From the derivatives by the op's two outputs, those by its inputs, in their slots. The number of nodes does not
// depend on that of the tokens, but they hold the state of every token.
std::vector<Array> linear_scan_adjoints(Inputs inputs, const Array& flow, const Array& state_flow);

}  // namespace skiff::arrays
