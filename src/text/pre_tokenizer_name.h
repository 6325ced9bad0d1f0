#pragma once

#include <string_view>

#include "text/vocabulary.h"

namespace skiff {

// Text of many scripts and shapes, for telling tokenizers apart.
std::string_view tokenizer_probe();

// The name for `tokenizer.ggml.pre` of one that has the same rules, or else cuts the probe into the same words.
Result<std::string_view> pre_tokenizer_name(const PreTokenizer& pre_tokenizer);

}  // namespace skiff
