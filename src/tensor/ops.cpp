#include "tensor/ops.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/strings.h"
#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

const Definition* find_definition(std::string_view name) {
    for (const std::span<const Definition> group : {elementwise_ops(), reducing_ops(), shaping_ops(), indexing_ops(),
                                                    linear_ops(), image_ops(), network_ops(), custom_ops()})
        if (const auto found = std::ranges::find(group, name, &Definition::name); found != group.end()) return &*found;
    return nullptr;
}

Status check_inputs(const Definition& op, std::span<const Tensor> inputs) {
    if (inputs.size() > op.most_inputs) return fail("it takes at most {} inputs", op.most_inputs);
    for (size_t i = 0; i < op.least_inputs; i++)
        if (i >= inputs.size() || !inputs[i]) return fail("input {} is missing", i);
    if (op.least_inputs > 0 && std::ssize(inputs[0].type().sizes) < op.least_rank)
        return fail("the first input needs at least {} {}", op.least_rank, op.least_rank == 1 ? "axis" : "axes");
    return {};
}

// The check of each input's values keeps a copy, so a long list is cut.
std::string context_of(std::string_view op, std::span<const Tensor> inputs) {
    constexpr size_t most_named = 8;
    std::string context(op);
    for (const Tensor& input : inputs.first(std::min(inputs.size(), most_named)))
        if (input) context += (context == op ? " of " : ", ") + to_string(input.type());
    if (inputs.size() > most_named) context += fmt::format(" and {} more", inputs.size() - most_named);
    return context;
}

std::string key_of(std::string_view op, const Attributes& attributes) {
    std::string key(op);
    for (const auto& [name, value] : attributes) {
        const auto* numbers = std::get_if<std::vector<double>>(&value);
        key += numbers ? fmt::format(" {}=({})", name, fmt::join(*numbers, ","))
                       : fmt::format(" {}={}", name, std::get<std::string>(value));
    }
    return key;
}

}  // namespace

Result<std::vector<Tensor>> apply(std::string_view op, std::vector<Tensor> inputs, Attributes attributes) {
    const Definition* definition = find_definition(op);
    if (!definition) return fail("there is no op '{}'", printable(op));
    const std::string context = context_of(op, inputs);
    if (const Status fits = check_inputs(*definition, inputs); !fits) return fits.error().within(context);

    std::string key = key_of(op, attributes);
    const auto trace = [definition, context, attributes = std::move(attributes)](Tracer& tracer,
                                                                                 std::span<const Array> in) -> Results {
        Call call(tracer, in, attributes, context);
        SKIFF_ASSIGN(std::vector<Array> results, definition->trace(call));
        SKIFF_TRY(call.check_all_read());
        if (definition->keeps_integers && in[0].format() == Format::i32) results[0] = to_integers(results[0]);
        return results;
    };
    Result<std::vector<Tensor>> results = Tensor::computed(std::move(key), std::move(inputs), trace);
    if (!results) return results.error().within(context);
    return results;
}

}  // namespace skiff::tensor
