#include "kernels/portable.h"

#include <algorithm>

#include "kernels/portable/kernels.h"

namespace skiff {
namespace {

template <class Kind>
concept HasKernel = requires(const Kind& kind, const portable::Job& job) { portable::build(kind, job); };

template <class Kind>
concept NeedsScratch = requires(const Kind& kind, const portable::Job& job) { portable::scratch_bytes(kind, job); };

}  // namespace

Extent locate(const Argument& argument, const Step& step, const Bounds& bounds, const Bindings& bindings) {
    Extent whole = {bindings.counts, symbol_count * sizeof(int32_t)};
    if (argument.source == Argument::scratch) {
        whole = {step.scratch.resolve(bindings), step.kernel.scratch_bytes};
    } else if (argument.source != Argument::counts) {
        const bool is_input = argument.source == Argument::input;
        const TensorType& type = (is_input ? step.node.inputs : step.node.outputs)[argument.index].type;
        whole = {(is_input ? step.inputs : step.outputs)[argument.index].resolve(bindings),
                 stored_bytes(type.format, type.elements(bounds))};
    }
    return {whole.place + argument.offset, round_up(whole.bytes, 4) - argument.offset};
}

bool has_portable(const Node& node) {
    const auto is_plain = [](const Value& value) { return value.type.layout == Layout::plain; };
    return (!is_fused(node) || node.as<op::ResidualNorm>()) && std::ranges::all_of(node.inputs, is_plain) &&
           std::visit([]<class Kind>(const Kind&) { return HasKernel<Kind>; }, node.op);
}

int64_t portable_scratch_bytes(const Node& node, const Bounds& bounds, const GpuTraits& gpu) {
    const auto bytes = [&]<class Kind>(const Kind& kind) -> int64_t {
        if constexpr (NeedsScratch<Kind>) return portable::scratch_bytes(kind, {node, bounds, gpu});
        return 0;
    };
    return std::visit(bytes, node.op);
}

PortableKernel build_portable(const Node& node, const Bounds& bounds, const GpuTraits& gpu) {
    SKIFF_ASSERT(has_portable(node));
    const auto launches = [&]<class Kind>(const Kind& kind) -> portable::Launches {
        if constexpr (HasKernel<Kind>) return portable::build(kind, {node, bounds, gpu});
        return {};
    };
    return {portable_scratch_bytes(node, bounds, gpu), std::visit(launches, node.op)};
}

}  // namespace skiff
