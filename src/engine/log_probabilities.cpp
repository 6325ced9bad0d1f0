#include "engine/log_probabilities.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace skiff {

LogProbabilities log_probabilities_of(std::span<const float> logits, Token chosen, int32_t top_count) {
    const float best = std::ranges::max(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - best);
    const double log_total = best + std::log(total);
    const auto value = [&](Token token) { return static_cast<float>(logits[token] - log_total); };

    std::vector<Token> top(std::min<size_t>(top_count, logits.size()));
    std::ranges::partial_sort_copy(std::views::iota(0, static_cast<Token>(logits.size())), top, [&](Token a, Token b) {
        return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
    });
    LogProbabilities result = {.chosen = value(chosen)};
    for (const Token token : top) result.top.push_back({token, value(token)});
    return result;
}

}  // namespace skiff
