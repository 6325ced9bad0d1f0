// Qwen4's memory of n-grams. Its hashes lie among the tensors, and its table in hundreds of shards.
#pragma once

#include "gguf/hf/family.h"

namespace skiff::hf {

// Does nothing for a model without one.
void describe_ngrams(const Config& config, Description& model);

}  // namespace skiff::hf
