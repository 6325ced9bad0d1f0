// A memory of phrases, which files call PLE. The n-grams that end at a token are hashed into a large table. Each
// residual stream takes as much of what is found there as it agrees with, and a short convolution spreads that in time.
#pragma once

#include "layers/basic.h"

namespace skiff {

// The block that has it, if any.
std::optional<int64_t> read_ngram_block(ModelBuilder& model, int64_t blocks);

// streams[tokens, streams, width] -> the same, with what the memory adds.
Value recall_ngrams(ModelBuilder& model, const std::string& prefix, const Value& streams, float epsilon);

}  // namespace skiff
