// Hyper-connections, sparse attention and what feeds it, in f64.
#pragma once

#include "check/tensor.h"

namespace skiff::checks {

Status evaluate_op(const op::HyperWeights& op, const NodeTensors& node);
Status evaluate_op(const op::GatedSum& op, const NodeTensors& node);
Status evaluate_op(const op::HyperUpdate& op, const NodeTensors& node);
Status evaluate_op(const op::TopK& op, const NodeTensors& node);
Status evaluate_op(const op::Delay& op, const NodeTensors& node);
Status evaluate_op(const op::PoolTokens& op, const NodeTensors& node);
Status evaluate_op(const op::Indexer& op, const NodeTensors& node);
Status evaluate_op(const op::SparseAttention& op, const NodeTensors& node);
Status evaluate_op(const op::NgramEmbedding& op, const NodeTensors& node);

}  // namespace skiff::checks
