// One function for each op that has a portable kernel.
#pragma once

#include "kernels/portable/launch.h"

namespace skiff::portable {

using Launches = std::vector<PortableLaunch>;

Launches build(const op::Elementwise& op, const Job& job);
Launches build(const op::Copy& op, const Job& job);
Launches build(const op::Concat& op, const Job& job);
Launches build(const op::HeadMatMul& op, const Job& job);
Launches build(const op::Sum& op, const Job& job);
Launches build(const op::Shortlist& op, const Job& job);
Launches build(const op::Gather& op, const Job& job);
Launches build(const op::Norm& op, const Job& job);
Launches build(const op::ResidualNorm& op, const Job& job);
Launches build(const op::CausalConv& op, const Job& job);
Launches build(const op::StateScan& op, const Job& job);
Launches build(const op::Rope& op, const Job& job);
Launches build(const op::Hadamard& op, const Job& job);
Launches build(const op::CacheWrite& op, const Job& job);
Launches build(const op::MatMul& op, const Job& job);
Launches build(const op::Route& op, const Job& job);
Launches build(const op::ExpertMatMul& op, const Job& job);
Launches build(const op::WeightedSum& op, const Job& job);
Launches build(const op::PrepareAttention& op, const Job& job);
Launches build(const op::Attention& op, const Job& job);
Launches build(const op::HyperWeights& op, const Job& job);
Launches build(const op::GatedSum& op, const Job& job);
Launches build(const op::HyperUpdate& op, const Job& job);
Launches build(const op::TopK& op, const Job& job);
Launches build(const op::Delay& op, const Job& job);
Launches build(const op::PoolTokens& op, const Job& job);
Launches build(const op::Indexer& op, const Job& job);
Launches build(const op::SparseAttention& op, const Job& job);
Launches build(const op::NgramEmbedding& op, const Job& job);
Launches build(const op::Iota& op, const Job& job);
Launches build(const op::Convert& op, const Job& job);
Launches build(const op::Clone& op, const Job& job);
Launches build(const op::Maximum& op, const Job& job);
Launches build(const op::Fold& op, const Job& job);
Launches build(const op::Take& op, const Job& job);
Launches build(const op::ScatterAdd& op, const Job& job);
Launches build(const op::Sort& op, const Job& job);
Launches build(const op::Convolution& op, const Job& job);
Launches build(const op::LinearScan& op, const Job& job);
Launches build(const op::Custom& op, const Job& job);

int64_t scratch_bytes(const op::MatMul& op, const Job& job);
int64_t scratch_bytes(const op::StateScan& op, const Job& job);
int64_t scratch_bytes(const op::HeadMatMul& op, const Job& job);
int64_t scratch_bytes(const op::ExpertMatMul& op, const Job& job);
int64_t scratch_bytes(const op::Attention& op, const Job& job);
int64_t scratch_bytes(const op::TopK& op, const Job& job);
int64_t scratch_bytes(const op::Indexer& op, const Job& job);
int64_t scratch_bytes(const op::SparseAttention& op, const Job& job);
int64_t scratch_bytes(const op::Sort& op, const Job& job);
int64_t scratch_bytes(const op::Convolution& op, const Job& job);

}  // namespace skiff::portable
