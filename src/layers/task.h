#pragma once

#include <optional>

namespace skiff {

// What a model is traced to give for each output token.
struct Task {
    enum class Output { logits, embeddings, scores };

    Output output = Output::logits;
    std::optional<bool> causal;    // in place of the model's own kind of attention; not with logits
    bool prediction_head = false;  // attaches the model's multi-token-prediction head as its drafter
};

}  // namespace skiff
