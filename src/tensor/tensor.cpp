#include "tensor/tensor.h"

#include <algorithm>
#include <unordered_set>

#include "graph/gradient.h"

namespace skiff::tensor {

void Tracer::forbid(const Array& violations, std::string message) {
    checks.push_back({violations.reshape({violations.elements()}).max({0}), std::move(message)});
}

// By recursion, a long chain of ops would overflow the stack.
Tensor::Origin::~Origin() {
    thread_local std::vector<Tensor>* orphans = nullptr;
    if (orphans) {
        std::ranges::move(inputs, std::back_inserter(*orphans));
        return;
    }
    for (orphans = &inputs; !inputs.empty();) {
        const Tensor last = std::move(inputs.back());
        inputs.pop_back();
    }
    orphans = nullptr;
}

Result<std::vector<Tensor>> Tensor::computed(std::string key, std::vector<Tensor> inputs, Trace trace) {
    Tracer trial;
    std::vector<Array> stand_ins;
    stand_ins.reserve(inputs.size());
    for (const Tensor& input : inputs)
        stand_ins.push_back(
            input ? Array(trial.graph, trial.graph.input("an input", input.type().in_graph()), input.type().sizes)
                  : Array());
    SKIFF_TRY(trial.graph.status());
    const Result<std::vector<Array>> results = trace(trial, stand_ins);
    SKIFF_TRY(trial.graph.status());
    SKIFF_TRY(results);

    const std::shared_ptr<Origin> origin(new Origin{{}, nullptr, std::move(key), std::move(inputs), std::move(trace)});
    std::vector<Tensor> outputs;
    for (const Array& result : *results) {
        SKIFF_TRY(origin->types.emplace_back(Type{result.format(), result.sizes()}).check());
        outputs.push_back({origin, outputs.size()});
    }
    return outputs;
}

Result<SharedBytes> Tensor::read() const {
    if (!origin_->contents) return fail("the tensor is still to be computed: evaluate it, and read the result");
    return origin_->contents->on_host();
}

std::vector<const Tensor::Origin*> origins_of(std::span<const Tensor> tensors) {
    std::vector<const Tensor::Origin*> order;
    std::unordered_set<const Tensor::Origin*> seen;
    std::vector<std::pair<const Tensor::Origin*, size_t>> path;  // with the input that is next
    const auto enter = [&](const Tensor& tensor) {
        if (tensor && seen.insert(&tensor.origin()).second) path.emplace_back(&tensor.origin(), 0);
    };
    for (const Tensor& tensor : tensors) {
        for (enter(tensor); !path.empty();) {
            auto& [origin, next] = path.back();
            if (next < origin->inputs.size()) {
                enter(origin->inputs[next++]);
                continue;
            }
            order.push_back(origin);
            path.pop_back();
        }
    }
    return order;
}

Result<std::vector<Tensor>> gradients(const Tensor& result, std::span<const Tensor> wanted) {
    if (result.type().format != Format::f32) return fail("{} has no gradient", to_string(result.type()));
    const std::vector<const Tensor::Origin*> sources = origins_of({&result, 1});
    const std::unordered_set<const Tensor::Origin*> is_source(sources.begin(), sources.end());
    std::vector<Tensor> inputs = {result};
    for (const Tensor& tensor : wanted) {
        const size_t index = inputs.size() - 1;
        if (tensor.type().format != Format::f32)
            return fail("tensor {} is {}, and only f32 has gradients", index, to_string(tensor.type()));
        if (!is_source.contains(&tensor.origin()))
            return fail("the result is not computed from tensor {}; an evaluated one has no history", index);
        inputs.push_back(tensor);
    }
    return Tensor::computed("gradients", std::move(inputs), [](Tracer& tracer, std::span<const Array> in) {
        return Result<std::vector<Array>>(
            skiff::gradients(in[0], arrays::full(tracer.graph, in[0].sizes(), 1), in.subspan(1)));
    });
}

}  // namespace skiff::tensor
