#include "remote/validation.h"

#include <algorithm>

namespace skiff::remote {
namespace {

// Far beyond any model. Kernels count within a row in 32 bits, and a launch has only so many workgroups.
constexpr int64_t max_row_elements = INT32_MAX, max_computed_elements = int64_t{1} << 34;
constexpr int64_t max_tensor_elements = int64_t{1} << 40;

bool suits(const TensorType& type, Use use) {
    if (type.shape[0].is_symbol() || !can_decode(type.format)) return false;
    switch (use) {
        case Use::matrix:
        case Use::table: return type.rank() == 2;
        case Use::experts:
        case Use::heads: return type.rank() == 3;
        case Use::keys:
        case Use::values:
            return type.rank() == 4 && is_cache_format(type.format) && type.size(2) == page_tokens &&
                   type.width() <= max_head_size;
        case Use::rows:
        case Use::filters: break;
    }
    return false;
}

// Those whose layouts an op's kernels take in a slot.
std::vector<Use> uses_in(const Node& node, int slot) {
    if (node.as<op::MatMul>() && slot == op::MatMul::weight) return {Use::matrix};
    if (node.as<op::ExpertMatMul>() && slot == op::ExpertMatMul::weight) return {Use::experts};
    if (node.as<op::HeadMatMul>() && slot == op::HeadMatMul::weight) return {Use::heads};
    if (node.as<op::Gather>() && slot == op::Gather::table) return {Use::table, Use::matrix};
    if (node.as<op::NgramEmbedding>() && slot == op::NgramEmbedding::table) return {Use::table};
    if (node.as<op::CacheWrite>() && slot == op::CacheWrite::cache) return {Use::keys, Use::values};
    if (node.as<op::Attention>() && slot == op::Attention::keys) return {Use::keys};
    if (node.as<op::Attention>() && slot == op::Attention::values) return {Use::values};
    return {};
}

Status check_layout(const Device& device, const TensorType& type, const std::vector<Use>& uses) {
    const auto gives_it = [&](Use use) { return checked_layout(device, type, use) == type.layout; };
    if (type.layout == Layout::plain || std::ranges::any_of(uses, gives_it)) return {};
    return fail("{} cannot have layout {} here", to_string(type), static_cast<uint32_t>(type.layout));
}

}  // namespace

Layout checked_layout(const Device& device, TensorType type, Use use) {
    type.layout = Layout::plain;
    return suits(type, use) ? device.layout_for(type, use) : Layout::plain;
}

Result<int64_t> checked_bytes(const Device& device, const TensorType& type, const Bounds& bounds, Contents contents) {
    const int64_t rows = type.shape[0].bound(bounds);
    if (std::max(rows, type.inner_elements()) > max_row_elements || type.elements(bounds) > max_tensor_elements)
        return fail("{} is too large", to_string(type));
    if (contents != Contents::any && type.shape[0].is_symbol()) return fail("{} has no fixed size", to_string(type));
    std::vector<Use> uses;
    if (contents != Contents::pages) uses = {Use::matrix, Use::table, Use::experts, Use::heads};
    if (contents != Contents::weight) uses.insert(uses.end(), {Use::keys, Use::values});
    SKIFF_TRY(check_layout(device, type, uses));
    return device.bytes_for(type, bounds);
}

Status check_graph(const Device& device, const Graph& graph, const Bounds& bounds) {
    for (const Graph::Input& input : graph.inputs()) SKIFF_TRY(checked_bytes(device, input.value.type, bounds));
    for (const Node& node : graph.nodes()) {
        if (is_fused(node)) return fail("{} comes fused, which only the worker may do", op_name(node.op));
        for (int slot = 0; slot < std::ssize(node.inputs); slot++)
            if (node.inputs[slot]) SKIFF_TRY(check_layout(device, node.inputs[slot].type, uses_in(node, slot)));
        for (int i = 0; i < std::ssize(node.outputs); i++) {
            const TensorType& type = node.outputs[i].type;
            SKIFF_TRY(checked_bytes(device, type, bounds));
            if (!aliased_input(node, i) && type.elements(bounds) > max_computed_elements)
                return fail("{} is too large", to_string(type));
        }
    }
    return {};
}

std::vector<bool> written_inputs(const Graph& graph) {
    const std::vector<int> roots = memory_roots(graph);
    std::vector<bool> is_written(graph.value_count()), inputs;
    for (const Node& node : graph.nodes())
        if (writes_in_place(node)) is_written[roots[node.outputs[0].id]] = true;
    for (const Graph::Input& input : graph.inputs()) inputs.push_back(is_written[input.value.id]);
    return inputs;
}

}  // namespace skiff::remote
