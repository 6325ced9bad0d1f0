// The tuned kernels. Each declines a node whose operands are not in the layouts that it reads.
#pragma once

#include "backends/cpu/target.h"
#include "device/plan.h"

namespace skiff::cpu {

struct Machine {
    const Routines& routines;
    int threads;
};

std::optional<Kernel> matmul_kernel(const Machine& machine, const Node& node, const Bounds& bounds);
std::optional<Kernel> head_matmul_kernel(const Machine& machine, const Node& node);
std::optional<Kernel> plain_product_kernel(const Machine& machine, const Node& node);  // of either kind
std::optional<Kernel> expert_kernel(const Machine& machine, const Node& node, const Bounds& bounds);
std::optional<Kernel> router_kernel(const Machine& machine, const Node& node, const Bounds& bounds);
std::optional<Kernel> attention_kernel(const Machine& machine, const Node& node, const Bounds& bounds);
std::optional<Kernel> recurrent_kernel(const Machine& machine, const Node& node);
// For the ops that work on a row or a token at a time.
std::optional<Kernel> row_kernel(const Machine& machine, const Node& node);
// These read plain layouts, and so also stand in for reference kernels.
std::optional<Kernel> sparse_kernel(const Machine& machine, const Node& node, const Bounds& bounds);
std::optional<Kernel> token_mixing_kernel(const Machine& machine, const Node& node);

}  // namespace skiff::cpu
