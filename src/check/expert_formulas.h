// Activations and routing in f64, as graph/ops.h defines them.
#pragma once

#include "graph/ops.h"

namespace skiff::checks {

double activate(const op::Activation& activation, double x, double up);

// One token's operands. Absent ones are empty.
struct RouteRow {
    std::span<const double> logits, bias, factors;
    std::span<const double> listed;  // its row of the table
};

void route_token(const op::Route& route, const RouteRow& row, double* ids, double* weights);

}  // namespace skiff::checks
