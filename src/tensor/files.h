// Tensors in files, under the names that the files give them.
#pragma once

#include <map>

#include "gguf/model_file.h"
#include "tensor/tensor.h"

namespace skiff::tensor {

// A tensor of a type that Skiff lacks is an error by itself, which leaves the others usable.
using NamedTensors = std::map<std::string, Result<Tensor>, std::less<>>;

// A GGUF file, a safetensors file or a Hugging Face folder. No element is read until it is needed.
Result<NamedTensors> read_tensors(const std::string& path);

// For write_gguf().
StoredTensor as_stored(std::string name, const Tensor& tensor);
Result<Tensor> from_stored(const StoredTensor& stored);

}  // namespace skiff::tensor
