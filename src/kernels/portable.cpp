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
