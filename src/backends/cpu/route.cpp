#include "backends/cpu/route.h"

#include <cmath>
#include <numeric>

namespace skiff::cpu {
namespace {

using op::Route;

void softmax(std::span<float> values) {
    const float highest = std::ranges::max(values);
    float total = 0;
    for (float& value : values) total += value = std::exp(value - highest);
    for (float& value : values) value /= total;
}

void score(Route::Scoring scoring, std::span<float> logits) {
    if (scoring == Route::softmax) softmax(logits);
    if (scoring == Route::sigmoid)
        for (float& x : logits) x = 1 / (1 + std::exp(-x));
    if (scoring == Route::sqrt_softplus)
        for (float& x : logits) x = std::sqrt(x > 20 ? x : std::log1p(std::exp(x)));
}

float ordered(float key) { return std::isnan(key) ? -INFINITY : key; }

// Moves the `count` indices with the highest keys to the front, best first.
void rank(std::span<int32_t> indices, int64_t count, const float* keys) {
    std::partial_sort(indices.begin(), indices.begin() + count, indices.end(),
                      [&](int32_t a, int32_t b) { return keys[a] > keys[b] || (keys[a] == keys[b] && a < b); });
}

void select(const Route& route, std::span<const float> keys, int32_t* ids) {
    const int64_t size = std::ssize(keys) / route.groups;
    int32_t groups[max_experts / 2], candidates[max_experts];
    std::iota(groups, groups + route.groups, 0);
    if (route.groups > 1) {
        float sums[max_experts / 2];
        for (int64_t group = 0; group < route.groups; group++) {
            float first = -INFINITY, second = -INFINITY;
            for (const float key : keys.subspan(group * size, size)) {
                second = std::max(second, std::min(first, key));
                first = std::max(first, key);
            }
            sums[group] = ordered(first + second);
        }
        rank(std::span(groups, route.groups), route.groups_used, sums);
    }
    for (int64_t i = 0; i < route.groups_used; i++)
        std::iota(candidates + i * size, candidates + (i + 1) * size, static_cast<int32_t>(groups[i] * size));
    rank(std::span(candidates, route.groups_used * size), route.used, keys.data());
    std::copy_n(candidates, route.used, ids);
}

}  // namespace

void route_token(const Call& call, int64_t token, std::span<const float> row) {
    const auto& route = call.op<Route>();
    const int64_t experts = std::ssize(row);
    const float *logits = row.data(), *bias = call.input(Route::bias);
    float scores[max_experts];
    std::copy_n(logits, experts, scores);
    score(route.scoring, std::span(scores, experts));

    int32_t* ids = call.output<int32_t>(Route::ids) + token * route.used;
    if (const auto* table = call.input<int32_t>(Route::table)) {
        const int32_t* listed = table + call.input<int32_t>(Route::tokens)[token] * route.used;
        for (int64_t u = 0; u < route.used; u++) ids[u] = std::clamp(listed[u], 0, static_cast<int32_t>(experts) - 1);
    } else {
        float keys[max_experts];
        const float* base = bias || route.groups > 1 ? scores : logits;
        for (int64_t expert = 0; expert < experts; expert++)
            keys[expert] = ordered(base[expert] + (bias ? bias[expert] : 0));
        select(route, std::span(keys, experts), ids);
    }

    const std::span weights(call.output(Route::weights) + token * route.used, route.used);
    for (int64_t u = 0; u < route.used; u++) weights[u] = scores[ids[u]];
    if (route.scoring == Route::late_softmax) softmax(weights);
    const float divisor = route.normalize ? std::max(std::reduce(weights.begin(), weights.end()), Route::min_sum) : 1;
    const float* factors = call.input(Route::factors);
    for (int64_t u = 0; u < route.used; u++) weights[u] *= route.scale / divisor * (factors ? factors[ids[u]] : 1);
}

void route(const Call& call) {
    constexpr int64_t effort = 16;  // of a logit, beside an element of a light row
    const TensorType& logits = call.input_type(Route::x);
    call.for_rows(call.rows(logits), effort * logits.width(), [&](int64_t token, int) {
        route_token(call, token, std::span(call.input(Route::x) + token * logits.width(), logits.width()));
    });
}

}  // namespace skiff::cpu
