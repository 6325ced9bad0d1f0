// What a model is trained on.
#pragma once

#include <algorithm>

#include "gguf/model_file.h"
#include "text/tokenizer.h"

namespace skiff::train {

struct Example {
    std::vector<Token> tokens;
    std::vector<bool> is_learned;  // by token: whether predicting it counts. Never the first.

    int64_t learned_tokens() const { return std::ranges::count(is_learned, true); }
};

// A file whose name ends in .jsonl has an object on each line, with a "text" or with "messages". Any other is one text.
// Texts are cut into examples that the context holds. Of a chat, only the assistant's turns are learned.
Result<std::vector<Example>> read_examples(const std::string& path, const ModelFile& model, int64_t context_tokens);

uint64_t fingerprint(std::span<const Example> examples);

}  // namespace skiff::train
