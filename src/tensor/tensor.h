// Tensors for programs. An op computes nothing: it gives a tensor that remembers how to, and an Evaluator does the
// work.
#pragma once

#include "tensor/contents.h"

namespace skiff::tensor {

using arrays::Array;

// What an op is traced into.
struct Tracer {
    Graph graph;
    struct Check {
        Array has_failed;  // one element
        std::string message;
    };
    std::vector<Check> checks;

    // The evaluation fails with this message if any element is above 0. Kernels cannot report errors themselves.
    void forbid(const Array& violations, std::string message);
};

// Absent inputs stay absent.
using Trace = std::function<Result<std::vector<Array>>(Tracer&, std::span<const Array> inputs)>;

// It never changes, and is cheap to copy. The default one is absent.
class Tensor {
public:
    struct Origin {
        std::vector<Type> types;
        std::unique_ptr<Contents> contents;  // or else the rest
        std::string key;                     // two with the same key and the same types of inputs trace alike
        std::vector<Tensor> inputs;
        Trace trace;

        ~Origin();
    };

    Tensor() = default;
    // From what Contents takes.
    template <class... Source>
    static Tensor holding(const Type& type, Source... source) {
        return {std::shared_ptr<Origin>(new Origin{{type}, std::make_unique<Contents>(type, std::move(source)...)}), 0};
    }
    template <class T>
    static Tensor of(Sizes sizes, std::vector<T> values) {
        return holding({std::is_integral_v<T> ? Format::i32 : Format::f32, std::move(sizes)},
                       SharedBytes::adopt(std::move(values)));
    }
    // It traces once at once, which checks the inputs and gives the types.
    static Result<std::vector<Tensor>> computed(std::string key, std::vector<Tensor> inputs, Trace trace);

    explicit operator bool() const { return origin_ != nullptr; }
    const Type& type() const { return origin_->types[output_]; }
    const Origin& origin() const { return *origin_; }
    size_t output() const { return output_; }

    Result<SharedBytes> read() const;  // fails if it is still to be computed

private:
    Tensor(std::shared_ptr<Origin> origin, size_t output) : origin_(std::move(origin)), output_(output) {}

    std::shared_ptr<Origin> origin_;
    size_t output_ = 0;
};

// All that the tensors come from, each after its own inputs.
std::vector<const Tensor::Origin*> origins_of(std::span<const Tensor> tensors);

// The derivative of the sum of `result` by each of `wanted`, which must be f32 and have a part in it.
Result<std::vector<Tensor>> gradients(const Tensor& result, std::span<const Tensor> wanted);

}  // namespace skiff::tensor
