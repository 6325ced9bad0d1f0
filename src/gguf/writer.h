#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gguf/model_file.h"

namespace skiff {

// A new part starts before the tensor that would pass a limit. 0 is no limit.
struct SplitLimits {
    int64_t max_tensors = 0;
    int64_t max_bytes = 0;  // of tensor data
    // In place of the limits: how many tensors each part has. The last takes all that are left.
    std::span<const int64_t> part_tensors;
};

// Writes GGUF version 3, loading one tensor at a time. No file appears until all are complete. Returns the paths:
// `path` itself, or for several parts NAME-00001-of-0000N.gguf and so on, where `path` is NAME.gguf.
Result<std::vector<std::string>> write_gguf(const std::string& path, const Metadata& metadata,
                                            std::span<const StoredTensor> tensors, SplitLimits limits = {});

// The paths that write_gguf() would return. It loads nothing.
std::vector<std::string> gguf_paths(const std::string& path, std::span<const StoredTensor> tensors, SplitLimits limits);

// A tensor for write_gguf() whose bytes are already at hand.
StoredTensor tensor_from_bytes(TensorInfo info, SharedBytes bytes);

}  // namespace skiff
