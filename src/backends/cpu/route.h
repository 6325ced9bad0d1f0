#pragma once

#include "backends/cpu/call.h"

namespace skiff::cpu {

// op::Route in its basic form.
void route(const Call& call);
// Writes one token's ids and weights.
void route_token(const Call& call, int64_t token, std::span<const float> row);

}  // namespace skiff::cpu
