#include "check/expert_formulas.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "check/formulas.h"

namespace skiff::checks {
namespace {

using Values = std::vector<double>;

double ordered(double key) { return std::isnan(key) ? -INFINITY : key; }

// The indices of `keys`, best first.
std::vector<int64_t> ranking(std::span<const double> keys) {
    std::vector<int64_t> order(keys.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return ordered(keys[a]) > ordered(keys[b]); });
    return order;
}

std::vector<int64_t> select(const op::Route& route, const Values& keys) {
    std::vector<int64_t> order = ranking(keys);
    if (route.groups == 1) return order;
    const int64_t size = std::ssize(keys) / route.groups;
    Values sums;
    for (int64_t group = 0; group < route.groups; group++) {
        const auto members = std::span(keys).subspan(group * size, size);
        const std::vector<int64_t> best = ranking(members);
        sums.push_back(ordered(members[best[0]]) + ordered(members[best[1]]));
    }
    std::vector<int64_t> kept = ranking(sums);
    kept.resize(route.groups_used);
    std::erase_if(order, [&](int64_t expert) { return std::ranges::count(kept, expert / size) == 0; });
    return order;
}

}  // namespace

double activate(const op::Activation& activation, double x, double up) {
    using enum op::Activation::Kind;
    if (activation.is_clamped()) {
        x = std::min<double>(x, activation.limit);
        up = std::clamp<double>(up, -activation.limit, activation.limit);
    }
    switch (activation.kind) {
        case silu:
        case swiglu_clamp: return x * sigmoid(x) * up;
        case gelu: return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2 * up;
        case relu: return std::max(x, 0.0) * up;
        case gelu_erf: return x * std::erfc(-x / std::numbers::sqrt2) / 2 * up;
        case gelu_quick: return x * sigmoid(1.702 * x) * up;
        case swiglu_oai: break;
    }
    return x * sigmoid(activation.alpha * x) * (up + 1);
}

void route_token(const op::Route& route, const RouteRow& row, double* ids, double* weights) {
    using enum op::Route::Scoring;
    Values scores(row.logits.begin(), row.logits.end()), keys = scores;
    if (route.scoring == softmax) checks::softmax(scores);
    for (double& score : scores) {
        if (route.scoring == sigmoid) score = checks::sigmoid(score);
        if (route.scoring == sqrt_softplus) score = std::sqrt(softplus(score));
    }
    if (!row.bias.empty() || route.groups > 1) keys = scores;
    for (size_t expert = 0; expert < row.bias.size(); expert++) keys[expert] += row.bias[expert];

    std::vector<int64_t> chosen = select(route, keys);
    for (size_t u = 0; u < row.listed.size(); u++)
        chosen[u] = std::clamp<int64_t>(static_cast<int64_t>(row.listed[u]), 0, std::ssize(keys) - 1);
    for (int64_t u = 0; u < route.used; u++) weights[u] = scores[chosen[u]];
    if (route.scoring == late_softmax) checks::softmax(std::span(weights, route.used));
    const double sum = std::reduce(weights, weights + route.used);
    for (int64_t u = 0; u < route.used; u++) {
        ids[u] = static_cast<double>(chosen[u]);
        if (route.normalize) weights[u] /= std::max<double>(sum, op::Route::min_sum);
        weights[u] *= route.scale * (row.factors.empty() ? 1 : row.factors[chosen[u]]);
    }
}

}  // namespace skiff::checks
