#pragma once

#include "device/plan.h"

namespace skiff::cpu {

Kernel elementwise_kernel(const Node& node, int threads);

}  // namespace skiff::cpu
