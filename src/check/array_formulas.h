// The f64 formulas of the ops that serve programs of tensors.
#pragma once

#include "check/tensor.h"

namespace skiff::checks {

Status evaluate_op(const op::Iota& op, const NodeTensors& node);
Status evaluate_op(const op::Convert& op, const NodeTensors& node);
Status evaluate_op(const op::Clone& op, const NodeTensors& node);
Status evaluate_op(const op::Maximum& op, const NodeTensors& node);
Status evaluate_op(const op::Fold& op, const NodeTensors& node);
Status evaluate_op(const op::Take& op, const NodeTensors& node);
Status evaluate_op(const op::ScatterAdd& op, const NodeTensors& node);
Status evaluate_op(const op::Sort& op, const NodeTensors& node);
Status evaluate_op(const op::Convolution& op, const NodeTensors& node);
Status evaluate_op(const op::DenseAttention& op, const NodeTensors& node);
Status evaluate_op(const op::LinearScan& op, const NodeTensors& node);
inline Status evaluate_op(const op::Custom& /*op*/, const NodeTensors& /*node*/) { return fail("it has no formula"); }

}  // namespace skiff::checks
