#include "backends/cuda/select.h"

#include <algorithm>

#include "backends/cuda/layouts.h"
#include "kernels/print_cuda.h"

namespace skiff::cuda {
namespace {

GpuTraits traits_of(const Target& target) {
    constexpr int64_t static_shared_bytes = 48 << 10;
    return {.subgroup_size = 32,
            .compute_units = target.multiprocessors,
            .workgroup_memory_bytes = static_shared_bytes,
            .reference_attention = target.reference_attention || target.deterministic,
            .matrix_tiles = target.features >= 80,
            .plain_weights = target.reference_kernels,
            .deterministic = target.deterministic};
}

bool is_in(const Node& node, int slot, Layout layout) { return node.inputs[slot].type.layout == layout; }

}  // namespace

std::optional<Kernel> select_kernel(const Node& node, const Bounds& bounds, const Target& target) {
    if (node.as<op::Route>() && target.has_tuned_products())
        if (std::optional<Kernel> kernel = select_route(node, bounds)) return kernel;
    if (node.as<op::Convolution>())
        if (std::optional<Kernel> kernel = select_convolution(node, target)) return kernel;
    if (std::ranges::all_of(node.inputs, [](const Value& input) { return input.type.layout == Layout::plain; })) {
        if (!has_portable(node)) return std::nullopt;
        return Kernel{"portable " + std::string(op_name(node.op)),
                      portable_scratch_bytes(node, bounds, traits_of(target))};
    }

    if (node.as<op::Gather>() && is_in(node, op::Gather::table, tiles_layout)) return select_gather(node, bounds);
    if (node.as<op::CacheWrite>() && is_in(node, op::CacheWrite::cache, pages_layout))
        return select_cache_write(node, bounds);
    if (node.as<op::PrepareAttention>() && is_in(node, op::PrepareAttention::key_cache, pages_layout) &&
        is_in(node, op::PrepareAttention::value_cache, pages_layout))
        return select_cache_write(node, bounds);
    if (node.as<op::Attention>() && is_in(node, op::Attention::keys, pages_layout) &&
        is_in(node, node.as<op::Attention>()->value_slot(), pages_layout))
        return select_attention(node, bounds, target);
    return select_product(node, bounds, target);
}

Result<std::vector<Launch>> launches_of(const Step& step, const Bounds& bounds, const Target& target) {
    if (const auto* tuned = std::any_cast<std::vector<Launch>>(&step.kernel.body)) return *tuned;
    SKIFF_ASSIGN(const PortableKernel kernel, build_portable(step.node, bounds, traits_of(target)));
    return printed_launches(kernel, [](const kl::Program& program) { return print_cuda(program).source; });
}

}  // namespace skiff::cuda
