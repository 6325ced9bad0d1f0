#pragma once

#include "gguf/model_file.h"

namespace skiff {

// Adds the tokenizer and the chat template of a Hugging Face folder to `metadata`, under GGUF's keys. Fails if those
// cannot describe the tokenizer.
Status store_vocabulary(const ModelFile& folder, Metadata& metadata);

}  // namespace skiff
