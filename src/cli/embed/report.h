// Prints embeddings and scores in llama-embedding's forms.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "gguf/pooling.h"

namespace skiff::cli {

enum class EmbeddingFormat { array, json, json_with_similarity, raw, readable };

struct EmbeddingReport {
    struct Row {
        size_t index;
        std::span<const float> values;
        std::string_view text;
    };

    std::vector<Row> rows;
    Pooling pooling = Pooling::none;
    std::span<const std::string> labels;
    bool whole_numbers = false;
};

Status print_report(const EmbeddingReport& report, EmbeddingFormat format);

}  // namespace skiff::cli
