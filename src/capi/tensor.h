#pragma once

#include "capi/boundary.h"
#include "tensor/tensor.h"

struct skiff_tensor : skiff::capi::ProcessBound {
    explicit skiff_tensor(skiff::tensor::Tensor held, const void* host_data = nullptr);
    // Of f32 in host memory, which is not set.
    explicit skiff_tensor(std::vector<int64_t> sizes);
    skiff_tensor(const skiff_tensor&) = delete;
    skiff_tensor& operator=(const skiff_tensor&) = delete;

    std::span<float> floats() const;  // of such a one

    skiff::tensor::Tensor value;
    std::string type_name;
    skiff_tensor_info info;
};

namespace skiff::capi {

// `name` is the array's, for errors.
Result<std::vector<tensor::Tensor>> read_tensor_list(const skiff_tensor* const* tensors, size_t count,
                                                     std::string_view name);

}  // namespace skiff::capi
