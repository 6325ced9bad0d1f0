#pragma once

#include "gguf/hf/family.h"
#include "gguf/hf/safetensors.h"

namespace skiff::hf {

// Gives one block's experts their GGUF form, in which a tensor holds a projection for all of them. `parts` are named by
// what follows `source` and a dot: a matrix for each expert and projection, or tensors that are stacked already.
Result<std::vector<StoredTensor>> convert_experts(const std::string& source, const RawTensors& parts,
                                                  const std::string& target_prefix, Transform transform);

}  // namespace skiff::hf
