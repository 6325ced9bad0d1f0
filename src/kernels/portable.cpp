#include "kernels/portable.h"

#include <algorithm>

#include "kernels/portable/kernels.h"
#include "kernels/strips.h"

namespace skiff {
namespace {

template <class Kind>
concept HasKernel = requires(const Kind& kind, const portable::Job& job) { portable::build(kind, job); };

template <class Kind>
concept NeedsScratch = requires(const Kind& kind, const portable::Job& job) { portable::scratch_bytes(kind, job); };

bool is_in_strips(const Value& value) { return value.type.layout == strips_layout; }

bool is_product_of_strips(const Node& node) {
    using op::MatMul;
    const auto* product = node.as<MatMul>();
    if (!product) return false;
    const auto weights = std::span(node.inputs).subspan(MatMul::weight, MatMul::weight_count(node.inputs));
    return std::ranges::all_of(weights, is_in_strips) && !node.inputs[MatMul::norm_bias] &&
           !(product->norm && product->norm->centered) &&
           (!product->activation || weights.front().type.format == weights.back().type.format);
}

Error too_large(const Node& node, const Bounds& bounds) {
    const TensorType* largest = &node.outputs[0].type;
    for (const Value& input : node.inputs)
        if (input && input.type.elements(bounds) > largest->elements(bounds)) largest = &input.type;
    return fail("{} is too large for a GPU's {} kernel", to_string(*largest), op_name(node.op));
}

}  // namespace

Extent locate(const Argument& argument, const Step& step, const Bounds& bounds, const Bindings& bindings) {
    Extent whole = {bindings.counts, symbol_count * sizeof(int32_t)};
    if (argument.source == Argument::scratch) {
        whole = {step.scratch.resolve(bindings), step.kernel.scratch_bytes};
    } else if (argument.source != Argument::counts) {
        const bool is_input = argument.source == Argument::input;
        const TensorType& type = (is_input ? step.node.inputs : step.node.outputs)[argument.index].type;
        whole = {(is_input ? step.inputs : step.outputs)[argument.index].resolve(bindings),
                 portable_bytes(type, bounds)};
    }
    return {whole.place + argument.offset, round_up(whole.bytes, 4) - argument.offset};
}

bool has_portable(const Node& node) {
    const auto is_plain = [](const Value& value) { return value.type.layout == Layout::plain; };
    if (is_product_of_strips(node) || (node.as<op::Gather>() && is_in_strips(node.inputs[op::Gather::table])))
        return true;
    const bool has_fused_form =
        node.as<op::ResidualNorm>() || node.as<op::PrepareAttention>() || node.as<op::Attention>();
    return (!is_fused(node) || has_fused_form) && std::ranges::all_of(node.inputs, is_plain) &&
           std::visit([]<class Kind>(const Kind&) { return HasKernel<Kind>; }, node.op);
}

int64_t portable_scratch_bytes(const Node& node, const Bounds& bounds, const GpuTraits& gpu) {
    const auto bytes = [&]<class Kind>(const Kind& kind) -> int64_t {
        if constexpr (NeedsScratch<Kind>) return portable::scratch_bytes(kind, {node, bounds, gpu});
        return 0;
    };
    return std::visit(bytes, node.op);
}

Result<PortableKernel> build_portable(const Node& node, const Bounds& bounds, const GpuTraits& gpu) {
    SKIFF_ASSERT(has_portable(node));
    const auto launches = [&]<class Kind>(const Kind& kind) -> portable::Launches {
        if constexpr (HasKernel<Kind>) return portable::build(kind, {node, bounds, gpu});
        return {};
    };
    PortableKernel kernel = {portable_scratch_bytes(node, bounds, gpu), std::visit(launches, node.op)};
    for (const PortableLaunch& launch : kernel.launches)
        if (!launch.program) return too_large(node, bounds);
    return kernel;
}

}  // namespace skiff
