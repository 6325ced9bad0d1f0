// Tensors, their ops and their evaluation.
#include "capi/tensor.h"

#include "base/strings.h"
#include "base/thread_pool.h"
#include "tensor/evaluator.h"
#include "tensor/ops.h"

using namespace skiff;
using namespace skiff::capi;

struct skiff_device : ProcessBound {
    std::unique_ptr<tensor::Evaluator> evaluator;
};

namespace {

tensor::Tensor unset_floats(std::vector<int64_t> sizes) {
    const tensor::Type type = {Format::f32, std::move(sizes)};
    return tensor::Tensor::holding(type, tensor::allocate_aligned(type.bytes()));
}

Result<tensor::Type> read_tensor_type(skiff_type number, const int64_t* shape, size_t rank) {
    constexpr size_t absurd_rank = 1024;
    const FormatInfo* known = find_format(static_cast<uint32_t>(number));
    if (!known) return fail("a tensor cannot have the type {}", number);
    if (rank > absurd_rank) return fail("a tensor cannot have {} axes", rank);
    SKIFF_ASSIGN(const std::span<const int64_t> sizes, read_array(shape, rank, "shape"));
    tensor::Type type = {known->format, {sizes.begin(), sizes.end()}};
    SKIFF_TRY(type.check());
    return type;
}

Result<tensor::Attributes> read_attributes(const skiff_attribute* attributes, size_t count) {
    SKIFF_ASSIGN(const std::span<const skiff_attribute> given, read_array(attributes, count, "attributes"));
    tensor::Attributes all;
    for (const skiff_attribute& attribute : given) {
        SKIFF_TRY(require(attribute.name, "an attribute's name"));
        if (all.contains(attribute.name)) return fail("the attribute {} is given twice", printable(attribute.name));
        if (attribute.text) {
            all[attribute.name] = attribute.text;
            continue;
        }
        SKIFF_ASSIGN(const auto numbers, read_array(attribute.numbers, attribute.count, "an attribute's numbers"));
        all[attribute.name] = std::vector(numbers.begin(), numbers.end());
    }
    return all;
}

Status clear_results(skiff_tensor** results, size_t count, std::string_view name) {
    SKIFF_TRY(read_array(results, count, name));
    std::fill_n(results, count, nullptr);
    return {};
}

// All of them or, after an exception, none.
void hand_over(const std::vector<tensor::Tensor>& tensors, skiff_tensor** results) {
    std::vector<std::unique_ptr<skiff_tensor>> handles;
    handles.reserve(tensors.size());
    for (const tensor::Tensor& tensor : tensors) handles.push_back(std::make_unique<skiff_tensor>(tensor));
    for (auto& handle : handles) *results++ = handle.release();
}

}  // namespace

skiff_tensor::skiff_tensor(tensor::Tensor held, const void* host_data)
    : value(std::move(held)),
      type_name(skiff::info(value.type().format).name),
      info{static_cast<skiff_type>(value.type().format),
           value.type().sizes.size(),
           value.type().sizes.data(),
           const_cast<void*>(host_data),
           type_name.c_str(),
           static_cast<size_t>(value.type().bytes()),
           value.origin().contents != nullptr} {}

skiff_tensor::skiff_tensor(std::vector<int64_t> sizes) : skiff_tensor(unset_floats(std::move(sizes))) {
    info.data = const_cast<std::byte*>(value.read()->bytes.data());
}

std::span<float> skiff_tensor::floats() const {
    return {static_cast<float*>(info.data), info.data_size / sizeof(float)};
}

Result<std::vector<tensor::Tensor>> capi::read_tensor_list(const skiff_tensor* const* tensors, size_t count,
                                                           std::string_view name) {
    SKIFF_ASSIGN(const auto handles, read_array(tensors, count, name));
    std::vector<tensor::Tensor> list;
    for (const skiff_tensor* handle : handles) {
        SKIFF_TRY(require(handle, fmt::format("{}[{}]", name, list.size())));
        list.push_back(handle->value);
    }
    return list;
}

skiff_status skiff_tensor_create(skiff_type type, const int64_t* shape, size_t rank, const void* data, size_t data_size,
                                 skiff_tensor** tensor) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(tensor, "tensor"));
        SKIFF_ASSIGN(const tensor::Type wanted, read_tensor_type(type, shape, rank));
        if (data_size != static_cast<size_t>(wanted.bytes()))
            return fail("{} has {} bytes, not {}", to_string(wanted), wanted.bytes(), data_size);
        SKIFF_ASSIGN(const auto given, read_array(static_cast<const std::byte*>(data), data_size, "data"));
        const SharedBytes copy = tensor::allocate_aligned(wanted.bytes());
        std::ranges::copy(given, const_cast<std::byte*>(copy.bytes.data()));
        *tensor = new skiff_tensor(tensor::Tensor::holding(wanted, copy), copy.bytes.data());
        return {};
    });
}

skiff_status skiff_tensor_wrap(skiff_type type, const int64_t* shape, size_t rank, void* data, skiff_tensor** tensor) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(tensor, "tensor"));
        SKIFF_ASSIGN(const tensor::Type wanted, read_tensor_type(type, shape, rank));
        SKIFF_ASSIGN(const auto given, read_array(static_cast<const std::byte*>(data), wanted.bytes(), "data"));
        if (!is_quantized(wanted.format) && reinterpret_cast<uintptr_t>(data) % stored_bytes(wanted.format, 1) != 0)
            return fail("data is not aligned for its type");
        *tensor = new skiff_tensor(tensor::Tensor::holding(wanted, SharedBytes{given}), data);
        return {};
    });
}

// In a child of fork(), the last reference to a device would wait for threads that are gone.
void skiff_tensor_free(skiff_tensor* tensor) { free_unless_inherited(tensor); }

const skiff_tensor_info* skiff_tensor_describe(const skiff_tensor* tensor) { return tensor ? &tensor->info : nullptr; }

skiff_status skiff_tensor_read(const skiff_tensor* tensor, const void** data) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(data, "data"));
        SKIFF_TRY(require(tensor, "tensor"));
        const Result<SharedBytes> bytes = tensor->value.read();
        SKIFF_TRY(outcome_of(bytes, tensor->info.is_evaluated ? SKIFF_ERROR_COMPUTE : SKIFF_ERROR_ARGUMENT));
        *data = bytes->bytes.data();
        return {};
    });
}

skiff_status skiff_apply(const char* op, const skiff_tensor* const* inputs, size_t input_count,
                         const skiff_attribute* attributes, size_t attribute_count, skiff_tensor** results,
                         size_t result_count) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_results(results, result_count, "results"));
        SKIFF_TRY(require(op, "op"));
        SKIFF_ASSIGN(const auto handles, read_array(inputs, input_count, "inputs"));
        std::vector<tensor::Tensor> operands;
        for (const skiff_tensor* handle : handles) operands.push_back(handle ? handle->value : tensor::Tensor());
        SKIFF_ASSIGN(tensor::Attributes settings, read_attributes(attributes, attribute_count));
        SKIFF_ASSIGN(const auto made, tensor::apply(op, std::move(operands), std::move(settings)));
        if (made.size() != result_count) return fail("{} has {} results, not {}", op, made.size(), result_count);
        hand_over(made, results);
        return {};
    });
}

skiff_status skiff_gradients(const skiff_tensor* result, const skiff_tensor* const* tensors, size_t count,
                             skiff_tensor** gradients) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_results(gradients, count, "gradients"));
        SKIFF_TRY(require(result, "result"));
        SKIFF_ASSIGN(const auto wanted, read_tensor_list(tensors, count, "tensors"));
        SKIFF_ASSIGN(const auto made, tensor::gradients(result->value, wanted));
        hand_over(made, gradients);
        return {};
    });
}

skiff_status skiff_device_open(const char* name, int32_t threads, skiff_device** device) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(device, "device"));
        SKIFF_TRY(check_range("threads", threads, 0, ThreadPool::max_threads));
        register_backends_once();
        auto evaluator = tensor::Evaluator::open(name ? name : "", {.threads = threads});
        SKIFF_TRY(outcome_of(evaluator, SKIFF_ERROR_LOAD));
        *device = new skiff_device{{}, *std::move(evaluator)};
        return {};
    });
}

void skiff_device_free(skiff_device* device) { free_unless_inherited(device); }

skiff_status skiff_evaluate(skiff_device* device, const skiff_tensor* const* tensors, size_t count,
                            skiff_tensor** results) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_results(results, count, "results"));
        SKIFF_TRY(require(device, "device"));
        SKIFF_TRY(device->check_process());
        SKIFF_ASSIGN(const auto wanted, read_tensor_list(tensors, count, "tensors"));
        const auto made = device->evaluator->evaluate(wanted);
        SKIFF_TRY(outcome_of(made, SKIFF_ERROR_COMPUTE));
        hand_over(*made, results);
        return {};
    });
}
