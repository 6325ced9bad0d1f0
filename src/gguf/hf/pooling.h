#pragma once

#include <string>

#include "gguf/hf/family.h"

namespace skiff::hf {

// What follows the last block in a classifier, or in a folder of sentence-transformers.
Status describe_pooling(const std::string& folder, const Config& config, Description& model);

}  // namespace skiff::hf
