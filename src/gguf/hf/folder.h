#pragma once

#include <string>

#include "gguf/reader.h"

namespace skiff::hf {

// A Hugging Face folder, with the keys and tensors that its GGUF conversion would have.
Result<gguf::Contents> read_folder(const std::string& folder);

}  // namespace skiff::hf
