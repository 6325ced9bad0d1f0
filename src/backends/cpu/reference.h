#pragma once

#include "device/plan.h"

namespace skiff::cpu {

// A plain f32 kernel that follows the op's definition. There is one for every primitive, unfused, on plain layouts.
std::optional<Kernel> reference_kernel(const Node& node, int threads);

Kernel shortlist_kernel();

std::optional<Kernel> array_kernel(const Node& node);

}  // namespace skiff::cpu
