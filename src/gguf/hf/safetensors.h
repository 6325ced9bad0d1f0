#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/mapped_file.h"

namespace skiff::hf {

// `bytes` lie within the file, but have not been checked against the type and the shape.
struct RawTensor {
    std::string type;  // "BF16"
    std::vector<int64_t> shape;
    SharedBytes bytes;
};

using RawTensors = std::map<std::string, RawTensor>;

Result<RawTensors> read_safetensors_file(const std::string& path);
// Reads model.safetensors, or the shards that model.safetensors.index.json names.
Result<RawTensors> read_safetensors(const std::string& folder);

}  // namespace skiff::hf
