// What several of the f64 formulas share.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

namespace skiff::checks {

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

inline void softmax(std::span<double> values) {
    const double highest = std::ranges::max(values);
    double total = 0;
    for (double& value : values) total += value = std::exp(value - highest);
    for (double& value : values) value /= total;
}

}  // namespace skiff::checks
