#pragma once

#include <string>

#include "gguf/hf/family.h"
#include "gguf/hf/safetensors.h"

namespace skiff::hf {

// A tensor that fill() makes from `sources` when it is loaded.
StoredTensor made(const TensorInfo& result, std::vector<SharedBytes> sources, std::function<void(std::byte*)> fill);
StoredTensor concatenated(const TensorInfo& result, const std::vector<SharedBytes>& parts);

using Rearrange = std::function<void(const std::byte* from, std::byte* to)>;

// Follows the tensor's load() with one more step, which makes a tensor described by `result`.
StoredTensor followed_by(const StoredTensor& tensor, const TensorInfo& result, Rearrange step);

// Rows `first` to `first + count` of each of the `runs` equal runs of a matrix's rows, as [runs, count, columns].
StoredTensor rows_of_runs(const StoredTensor& matrix, std::string name, int64_t runs, int64_t first, int64_t count);
// Of a matrix, or of each in a stack.
StoredTensor transposed(const StoredTensor& tensor);

// Checks a tensor and gives its GGUF form under `target`. The rearranging is left to load().
Result<StoredTensor> convert_tensor(const std::string& name, const RawTensor& raw, const std::string& target,
                                    Transform transform, int64_t head_size);

Result<std::vector<int64_t>> read_integers(const std::string& name, const RawTensor& raw);

}  // namespace skiff::hf
