#pragma once

#include "backends/cpu/call.h"

namespace skiff::cpu {

// op::Route in its basic form.
void route(const Call& call);

}  // namespace skiff::cpu
