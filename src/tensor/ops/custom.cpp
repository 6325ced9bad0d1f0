// The op that runs a user's kernel.
#include "base/numeric.h"
#include "kernels/script.h"
#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

Results custom(Call& call) {
    kl::Script::Definition definition = {call.text("source")};
    std::vector<Value> inputs;
    for (size_t i = 0; i < call.input_count(); i++) {
        if (!call.stored(i)) return fail("input {} is missing", i);
        const bool is_integer = call.stored(i).format() == Format::i32;
        definition.tensors.push_back({is_integer, call.stored(i).sizes()});
        inputs.push_back((is_integer ? call.stored(i) : call.input(i)).value());
    }
    const Type result = {Format::f32, call.integers("shape", {}, 1)};
    SKIFF_TRY(result.check());
    const int64_t elements = result.in_graph().elements({});
    definition.tensors.push_back({false, result.sizes});
    definition.group_size = call.integer("group_size", 128, 1);
    definition.groups = call.integer("groups", ceil_div(elements, definition.group_size), 1);
    SKIFF_ASSIGN(auto script, kl::Script::compile(std::move(definition)));
    const Value made = call.graph().apply(op::Custom{std::move(script), elements}, std::move(inputs));
    return one(Array(call.graph(), made, result.sizes));
}

constexpr Definition custom_definitions[] = {{"custom", 0, 6, 0, custom}};

}  // namespace

std::span<const Definition> custom_ops() { return custom_definitions; }

}  // namespace skiff::tensor
