#include "runtime/regions.h"

#include <algorithm>
#include <numeric>

#include "runtime/placement.h"

namespace skiff {
namespace {

// How a node works on parts.
struct Rule {
    std::vector<int> input_axes;
    int output_axis = undivided;  // if it closes its region
};

Rule rule_of(const Node& node, std::initializer_list<std::pair<int, int>> slots_and_axes, int output_axis) {
    Rule rule = {std::vector(node.inputs.size(), undivided), output_axis};
    for (const auto& [slot, axis] : slots_and_axes)
        if (node.inputs[slot]) rule.input_axes[slot] = axis;
    return rule;
}

std::optional<Rule> opening_rule(const Node& node) {
    using op::ExpertMatMul;
    if (node.outputs[0].type.width() == 1) return std::nullopt;
    if (node.as<op::MatMul>()) return rule_of(node, {{op::MatMul::weight, 0}}, 1);
    if (node.as<ExpertMatMul>()) return rule_of(node, {{ExpertMatMul::weight, 1}, {ExpertMatMul::bias, 1}}, 2);
    return std::nullopt;
}

// Operands meet at their last axes, and one that is broadcast along the divided axis stays whole.
Rule broadcasting_rule(const Node& node, int axes_after) {
    Rule rule = {{}, node.outputs[0].type.rank() - 1 - axes_after};
    for (const Value& input : node.inputs) {
        const int axis = input.type.rank() - 1 - axes_after;
        rule.input_axes.push_back(input && axis >= 0 && input.type.shape[axis] != Dim(1) ? axis : undivided);
    }
    return rule;
}

std::optional<Rule> view_rule(const Node& node, int axis) {
    const TensorType &from = node.inputs[op::View::x].type, &to = node.outputs[0].type;
    int64_t before = 1, seen = 1;
    for (int earlier = 1; earlier < axis; earlier++) before *= from.size(earlier);
    for (int same = 1; same < to.rank() && from.shape[0] == to.shape[0]; seen *= to.size(same++))
        if (seen == before && to.size(same) > 1) return Rule{{axis}, same};
    return std::nullopt;
}

bool copies_within_heads(const op::Copy& copy, const TensorType& from) {
    const int64_t head = from.inner_elements() / from.size(1);
    int64_t last = copy.offset;
    for (const auto& [size, stride] : std::span(copy.axes).subspan(1)) last += (size - 1) * stride;
    return copy.axes[0].size == from.size(1) && copy.axes[0].stride == head && last < head;
}

// For a node whose input in `slot` is divided along `axis`.
std::optional<Rule> continuing_rule(const Node& node, int slot, int axis) {
    using op::Attention;
    using op::CacheWrite;
    const TensorType& type = node.inputs[slot].type;
    const bool is_last = axis == type.rank() - 1;
    if (node.as<op::Elementwise>() || node.as<op::Activation>()) return broadcasting_rule(node, type.rank() - 1 - axis);
    if (node.as<op::View>()) return view_rule(node, axis);
    if (is_last && (node.as<op::MatMul>() || node.as<op::ExpertMatMul>()))
        return rule_of(node, {{op::MatMul::x, axis}, {op::MatMul::weight, node.as<op::MatMul>() ? 1 : 2}}, undivided);
    if (is_last || axis != 1) return std::nullopt;

    const auto* copy = node.as<op::Copy>();
    if (node.as<op::Norm>() || node.as<op::Hadamard>() || node.as<op::Rope>() ||
        (copy && copies_within_heads(*copy, type)))
        return rule_of(node, {{0, 1}}, 1);
    if (node.as<op::Concat>() && node.as<op::Concat>()->axis != 1) return Rule{std::vector(node.inputs.size(), 1), 1};
    if (node.as<CacheWrite>())
        return rule_of(node, {{CacheWrite::cache, 1}, {CacheWrite::x, 1}, {CacheWrite::queries, 1}}, 1);
    if (!node.as<Attention>() || node.inputs[Attention::bias]) return std::nullopt;
    return rule_of(node,
                   {{Attention::queries, 1},
                    {Attention::keys, 1},
                    {Attention::values, 1},
                    {Attention::slopes, 0},
                    {Attention::sinks, 0}},
                   1);
}

// Every product opens a draft of a region. Drafts merge where their values meet, and most fail at some op.
class RegionFinder {
public:
    explicit RegionFinder(const ModelGraph& model)
        : graph_(model.graph), roots_(memory_roots(graph_)), values_(graph_.value_count()) {
        for (size_t i = 0; i < model.sources.size(); i++)
            values_[graph_.inputs()[i].value.id].source = &model.sources[i];
        for (const Node& node : graph_.nodes())
            for (const Value& input : node.inputs)
                if (input) values_[input.id].readers++;
    }

    void add(const Node& node, bool may_split) {
        std::optional<RegionNode> member = may_split ? join(node) : std::nullopt;
        for (const Value& input : node.inputs) {
            if (!input) continue;
            Known& known = values_[input.id];
            known.was_read = true;
            if (!member && known.axis != undivided) draft(known.region).has_failed = true;
        }
        nodes_.push_back(std::move(member));
    }

    Regions finish(const std::vector<Value>& results) && {
        for (const Value& result : results)
            if (values_[result.id].axis != undivided) draft(values_[result.id].region).has_failed = true;
        Regions found;
        std::vector<std::optional<size_t>> numbers(drafts_.size());
        for (std::optional<RegionNode>& node : nodes_) {
            if (!node) continue;
            const size_t root = root_of(node->region);
            const Draft& whole = drafts_[root];
            if (whole.has_failed || !whole.is_worthwhile || whole.region.columns == 0 || whole.region.units < 2) {
                node.reset();
                continue;
            }
            if (!numbers[root]) {
                numbers[root] = found.regions.size();
                found.regions.push_back(whole.region);
            }
            node->region = *numbers[root];
        }
        found.nodes = std::move(nodes_);
        return found;
    }

private:
    struct Draft {
        size_t parent;
        Region region = {};
        bool has_failed = false;
        bool is_worthwhile = false;  // unlike two thin products in a row, as an adapter has
    };
    struct Known {
        const InputSource* source = nullptr;
        int readers = 0;
        bool was_read = false;
        int axis = undivided;
        size_t region = 0;
        std::optional<size_t> closing_experts;  // the node that makes it
    };

    size_t root_of(size_t index) const {
        while (drafts_[index].parent != index) index = drafts_[index].parent;
        return index;
    }
    Draft& draft(size_t index) { return drafts_[root_of(index)]; }

    void merge(size_t index, size_t other) {
        Draft &kept = draft(index), &gone = draft(other);
        if (&kept == &gone) return;
        kept.region = {std::gcd(kept.region.units, gone.region.units),
                       std::max(kept.region.columns, gone.region.columns),
                       kept.region.weight_bytes + gone.region.weight_bytes};
        kept.has_failed |= gone.has_failed;
        kept.is_worthwhile |= gone.is_worthwhile;
        gone.parent = kept.parent;
    }

    bool is_weight(const Value& value) const {
        return values_[value.id].source && std::holds_alternative<WeightLoader>(*values_[value.id].source);
    }
    bool is_in_plane(const Value& value) const {
        const InputSource* source = values_[roots_[value.id]].source;
        return source && is_plane(*source);
    }

    // A weight is cut as it loads, and a computed value as it is read. A plane has one form for all its readers.
    bool can_take(const Value& input, int axis) const {
        const Known& known = values_[input.id];
        if (known.axis != undivided || axis == undivided) return known.axis == axis;
        if (is_in_plane(input)) return known.source && !known.was_read;
        return is_weight(input) || (axis > 0 && input.type.format == Format::f32);
    }

    std::optional<RegionNode> weigh_terms(const Node& node) {
        const Known& terms = values_[node.inputs[op::WeightedSum::x].id];
        if (!terms.closing_experts || terms.readers > 1 || node.inputs[op::WeightedSum::residual] ||
            values_[node.inputs[op::WeightedSum::mix].id].axis != undivided)
            return std::nullopt;
        std::optional<RegionNode>& product = nodes_[*terms.closing_experts];
        SKIFF_ASSERT(product);
        product->gives = RegionNode::terms;
        return RegionNode{product->region, std::vector(node.inputs.size(), undivided), RegionNode::sum};
    }

    std::optional<RegionNode> join(const Node& node) {
        if (node.as<op::WeightedSum>()) return weigh_terms(node);
        const auto is_divided = [&](const Value& input) { return input && values_[input.id].axis != undivided; };
        const auto divided = std::ranges::find_if(node.inputs, is_divided);
        const int first_slot = static_cast<int>(divided - node.inputs.begin());
        const std::optional<Rule> rule = divided == node.inputs.end()
                                             ? opening_rule(node)
                                             : continuing_rule(node, first_slot, values_[divided->id].axis);
        if (!rule) return std::nullopt;
        for (size_t slot = 0; slot < node.inputs.size(); slot++)
            if (node.inputs[slot] && !can_take(node.inputs[slot], rule->input_axes[slot])) return std::nullopt;

        const size_t index = drafts_.size();
        drafts_.push_back({.parent = index, .is_worthwhile = node.as<op::Attention>() || node.as<op::Activation>()});
        for (size_t slot = 0; slot < node.inputs.size(); slot++)
            if (rule->input_axes[slot] != undivided) divide(node.inputs[slot], rule->input_axes[slot], index);
        const Value& output = node.outputs[0];
        if (rule->output_axis == undivided) {
            draft(index).region.columns = node.inputs[op::MatMul::weight].type.width();
            if (node.as<op::ExpertMatMul>()) values_[output.id].closing_experts = nodes_.size();
            return RegionNode{index, rule->input_axes, RegionNode::sum};
        }
        values_[output.id].axis = rule->output_axis;
        values_[output.id].region = index;
        divide(output, rule->output_axis, index);
        return RegionNode{index, rule->input_axes, RegionNode::parts, rule->output_axis};
    }

    void divide(const Value& value, int axis, size_t index) {
        Known& known = values_[value.id];
        if (known.axis == undivided && is_in_plane(value)) {
            known.axis = axis;
            known.region = index;
        }
        if (known.axis != undivided) merge(index, known.region);
        const TensorType& type = value.type;
        const int64_t block = axis == type.rank() - 1 ? info(type.format).block_elements : 1;
        Region& region = draft(index).region;
        region.units = std::gcd(region.units, type.size(axis) / block);
        if (is_weight(value)) region.weight_bytes += stored_bytes(type.format, type.elements({}));
    }

    const Graph& graph_;
    std::vector<int> roots_;
    std::vector<Known> values_;  // by id
    std::vector<Draft> drafts_;
    std::vector<std::optional<RegionNode>> nodes_;
};

}  // namespace

Regions find_regions(const ModelGraph& model, const std::vector<bool>& may_split) {
    RegionFinder finder(model);
    for (size_t i = 0; i < may_split.size(); i++) finder.add(model.graph.nodes()[i], may_split[i]);
    std::vector<Value> results = model.graph.outputs();
    if (model.draft) results.push_back(model.draft->logits);
    return std::move(finder).finish(results);
}

}  // namespace skiff
