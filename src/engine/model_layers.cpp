#include "engine/model_layers.h"

#include <algorithm>
#include <charconv>
#include <set>

namespace skiff {
namespace {

// The file's name for what an input comes from: an adapter's factors and a tensor's parts go where the tensor goes.
std::string_view stored_name(std::string_view input) {
    constexpr std::string_view adapter = "adapter.";
    if (input.starts_with(adapter)) input.remove_prefix(input.find('.', adapter.size()) + 1);
    return input.substr(0, input.find('['));
}

std::optional<int64_t> block_of(std::string_view name) {
    constexpr std::string_view prefix = "blk.";
    int64_t block = 0;
    if (!name.starts_with(prefix)) return std::nullopt;
    if (std::from_chars(name.data() + prefix.size(), name.data() + name.size(), block).ec != std::errc())
        return std::nullopt;
    return block;
}

// "0-3, 7"
std::string list_runs(const std::set<int64_t>& numbers) {
    std::string text;
    for (const int64_t number : numbers) {
        if (!numbers.contains(number - 1))
            text += fmt::format("{}{}", text.empty() ? "" : ", ", number);
        else if (!numbers.contains(number + 1))
            text += fmt::format("-{}", number);
    }
    return text;
}

}  // namespace

ModelLayers::ModelLayers(const ModelGraph& model, std::span<const TensorOverride> overrides)
    : matched_(overrides.size()) {
    const Graph& graph = model.graph;
    struct Tensor {
        std::optional<int64_t> block;
        std::optional<size_t> override_index;
        int64_t weight_bytes = 0;
    };
    std::vector<Tensor> tensors(graph.value_count());
    for (size_t i = 0; i < model.sources.size(); i++) {
        const Value& value = graph.inputs()[i].value;
        const std::string_view name = stored_name(graph.inputs()[i].name);
        Tensor& tensor = tensors[value.id] = {block_of(name)};
        if (!std::holds_alternative<WeightLoader>(model.sources[i])) continue;
        tensor.weight_bytes = stored_bytes(value.type.format, value.type.elements({}));
        // Tables that Skiff computes itself have no dot in their names.
        for (size_t index = overrides.size(); name.find('.') != std::string_view::npos && index-- > 0;) {
            if (!overrides[index].matches(name)) continue;
            tensor.override_index = index;
            matched_[index] = true;
        }
    }

    const std::vector<int> roots = memory_roots(graph);
    std::vector<bool> reads_weights;
    size_t first_in_block = SIZE_MAX, last_in_block = 0;
    bool is_past_logits = false;  // an attached drafter has blocks of its own, which go with the output
    for (const Node& node : graph.nodes()) {
        Work& work = nodes_.emplace_back(Work{.uses_experts = node.as<op::ExpertMatMul>() != nullptr});
        int64_t largest = 0;
        reads_weights.push_back(false);
        for (const Value& value : node.inputs) {
            if (!value) continue;
            const Tensor& tensor = tensors[roots[value.id]];
            if (tensor.weight_bytes > 0 || tensor.block) reads_weights.back() = true;
            if (!work.layer && !is_past_logits) work.layer = tensor.block;
            if (!tensor.override_index || tensor.weight_bytes <= largest) continue;
            largest = tensor.weight_bytes;
            work.override_index = tensor.override_index;
        }
        if (work.layer) {
            blocks_ = std::max(blocks_, *work.layer + 1);
            last_in_block = nodes_.size() - 1;
            first_in_block = std::min(first_in_block, last_in_block);
        }
        is_past_logits |= node.outputs[0].id == graph.outputs()[0].id;
    }
    for (size_t i = 0; i < nodes_.size(); i++) {
        if (i < first_in_block) nodes_[i].layer = input_layer;
        if (i > last_in_block && reads_weights[i]) nodes_[i].layer = blocks_;
    }
}

bool ModelLayers::has_experts() const { return std::ranges::any_of(nodes_, &Work::uses_experts); }

bool ModelLayers::matches_any_tensor(size_t override_index) const { return matched_[override_index]; }

std::vector<int> ModelLayers::wishes(const LayerPlan& plan) const {
    std::vector<int> wishes;
    for (const auto& [layer, uses_experts, override_index] : nodes_) {
        if (override_index)
            wishes.push_back(plan.overrides[*override_index]);
        else if (!layer || layer == input_layer)
            wishes.push_back(any_device);
        else
            wishes.push_back(uses_experts && plan.experts_on_host[*layer] ? plan.host : plan.devices[*layer]);
    }
    // A token reads one row of the embedding, which the CPU takes straight from the file.
    const bool uses_host = plan.input_on_host || (plan.host != any_device && std::ranges::count(wishes, plan.host) > 0);
    for (size_t i = 0; i < nodes_.size(); i++)
        if (nodes_[i].layer == input_layer && !nodes_[i].override_index)
            wishes[i] = uses_host ? plan.host : plan.devices[0];
    return wishes;
}

std::vector<bool> ModelLayers::overridden_nodes() const {
    std::vector<bool> overridden(nodes_.size());
    for (size_t i = 0; i < nodes_.size(); i++) overridden[i] = nodes_[i].override_index.has_value();
    return overridden;
}

std::string ModelLayers::describe(const LayerPlan& plan, const Placement& placement, int device,
                                  const std::vector<bool>& has_part) const {
    const bool has_parts = std::ranges::count(has_part, true) > 0;
    std::set<int64_t> own, borrowed;
    for (size_t i = 0; i < nodes_.size(); i++) {
        const std::optional<int64_t> layer = nodes_[i].layer;
        if (!layer) continue;
        const bool is_block = layer != input_layer && layer != blocks_;
        if (placement.nodes[i] != device && !(is_block && has_parts && has_part[i])) continue;
        (!is_block || (!has_parts && plan.devices[*layer] == device) ? own : borrowed).insert(*layer);
    }
    const bool has_input = own.erase(input_layer) > 0, has_output = own.erase(blocks_) > 0;
    std::string text;
    const auto add = [&](const std::string& part) { text += (text.empty() ? "" : ", ") + part; };
    const auto blocks = [](const std::set<int64_t>& numbers) {
        return fmt::format("block{} {}", numbers.size() > 1 ? "s" : "", list_runs(numbers));
    };
    if (has_input) add("the input");
    if (!own.empty()) add(blocks(own));
    if (!borrowed.empty()) add("parts of " + blocks(borrowed));
    if (has_output) add("the output");
    return text;
}

}  // namespace skiff
