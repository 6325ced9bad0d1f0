// All that a family may ask of a model file.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/model_graph.h"

namespace skiff {

struct SourceTensor {
    Format format;
    std::vector<int64_t> shape;  // slowest axis first
    WeightLoader load;
};

// Keys and tensors have GGUF's names.
class ModelSource {
public:
    virtual ~ModelSource() = default;

    virtual bool has_key(std::string_view key) const = 0;
    virtual Result<int64_t> integer(std::string_view key) const = 0;
    virtual Result<float> number(std::string_view key) const = 0;
    virtual Result<std::string> word(std::string_view key) const = 0;  // safe to print
    virtual bool is_array(std::string_view key) const = 0;
    virtual Result<std::vector<int64_t>> integers(std::string_view key) const = 0;  // booleans too
    virtual Result<std::vector<float>> numbers(std::string_view key) const = 0;

    // Nothing if there is no such tensor.
    virtual std::optional<SourceTensor> tensor(std::string_view name) const = 0;
};

}  // namespace skiff
