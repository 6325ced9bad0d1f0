// The recurrent ops in f64.
#pragma once

#include "check/tensor.h"

namespace skiff::checks {

Status evaluate_op(const op::CausalConv& op, const NodeTensors& node);
Status evaluate_op(const op::StateScan& op, const NodeTensors& node);

}  // namespace skiff::checks
