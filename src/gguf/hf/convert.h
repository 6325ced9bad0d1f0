#pragma once

#include <string>

#include "gguf/hf/family.h"
#include "gguf/hf/safetensors.h"

namespace skiff::hf {

// Checks a tensor and gives its GGUF form under `target`. The rearranging is left to load().
Result<StoredTensor> convert_tensor(const std::string& name, const RawTensor& raw, const std::string& target,
                                    Transform transform, int64_t head_size);

Result<std::vector<int64_t>> read_integers(const std::string& name, const RawTensor& raw);

}  // namespace skiff::hf
