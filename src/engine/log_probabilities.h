#pragma once

#include <span>
#include <vector>

#include "text/vocabulary.h"

namespace skiff {

struct LogProbability {
    Token token = 0;
    float value = 0;  // natural
};

// The model's own, before any bias, penalty, temperature or grammar.
struct LogProbabilities {
    float chosen = 0;
    std::vector<LogProbability> top;  // the likeliest first
};

// The logits are finite.
LogProbabilities log_probabilities_of(std::span<const float> logits, Token chosen, int32_t top_count);

}  // namespace skiff
