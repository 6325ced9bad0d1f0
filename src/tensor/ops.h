// The ops of docs/ops.md, by name.
#pragma once

#include <map>
#include <variant>

#include "tensor/tensor.h"

namespace skiff::tensor {

using Attributes = std::map<std::string, std::variant<std::vector<double>, std::string>, std::less<>>;

// An error names the op and the types of its inputs.
Result<std::vector<Tensor>> apply(std::string_view op, std::vector<Tensor> inputs, Attributes attributes = {});

}  // namespace skiff::tensor
