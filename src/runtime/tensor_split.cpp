#include "runtime/tensor_split.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "runtime/regions.h"

namespace skiff {
namespace {

// One device's run of a region's units.
struct Part {
    int device;
    int64_t first, count, units;

    int64_t start_in(int64_t size) const { return size / units * first; }
    int64_t length_in(int64_t size) const { return size / units * count; }
};

// Tuned kernels like whole tiles of columns, which are worth some imbalance.
int64_t coarse_units(const Region& region, int64_t devices) {
    constexpr int64_t tile_columns = 256, least_units_each = 4;
    int64_t units = region.units;
    while (units % 2 == 0 && units / 2 >= least_units_each * devices && region.columns / units < tile_columns)
        units /= 2;
    return units;
}

// By region. A unit that rounding leaves over goes to the device that is owed the most bytes so far.
std::vector<std::vector<Part>> share_out(std::span<const Region> regions, std::span<const TensorSplit::Share> shares) {
    std::vector<std::vector<Part>> all;
    std::vector<double> owed(shares.size());
    for (const Region& region : regions) {
        const int64_t units = coarse_units(region, std::ssize(shares));
        const double unit_bytes = static_cast<double>(region.weight_bytes) / units;
        std::vector<int64_t> counts;
        int64_t left = units;
        for (size_t i = 0; i < shares.size(); i++) {
            constexpr double rounding = 1e-9;
            const double due = shares[i].fraction * units;
            left -= counts.emplace_back(static_cast<int64_t>(due + rounding));
            owed[i] += (due - counts[i]) * unit_bytes;
        }
        for (; left > 0; left--) {
            const auto most = std::ranges::max_element(owed);
            *most -= unit_bytes;
            counts[most - owed.begin()]++;
        }
        std::vector<Part>& parts = all.emplace_back();
        int64_t first = 0;
        for (size_t i = 0; i < shares.size(); first += counts[i++])
            if (counts[i] > 0) parts.push_back({shares[i].device, first, counts[i], units});
    }
    return all;
}

WeightLoader loader_of_part(WeightLoader whole, const TensorType& type, int axis, const Part& part) {
    int64_t runs = 1;
    for (int earlier = 0; earlier < axis; earlier++) runs *= type.size(earlier);
    return [whole = std::move(whole), runs, part]() -> Result<SharedBytes> {
        SKIFF_ASSIGN(const SharedBytes all, whole());
        const int64_t run = std::ssize(all.bytes) / runs, start = part.start_in(run), length = part.length_in(run);
        if (runs == 1 && all.file) return all.slice(start, length);
        std::vector<std::byte> bytes(runs * length);
        for (int64_t i = 0; i < runs; i++) std::copy_n(&all.bytes[i * run + start], length, &bytes[i * length]);
        all.release();
        return SharedBytes::adopt(std::move(bytes));
    };
}

// The op's attributes for a part of its result.
Op op_for_part(const Node& node, int axis, const Part& part) {
    Op op = node.op;
    if (auto* view = std::get_if<op::View>(&op)) view->shape[axis] = part.length_in(view->shape[axis].size);
    if (auto* copy = std::get_if<op::Copy>(&op)) copy->axes[0].size = part.length_in(copy->axes[0].size);
    return op;
}

class TensorSplitter {
public:
    TensorSplitter(const ModelGraph& whole, const TensorSplit& split)
        : whole_(whole), nodes_(whole.graph.nodes()), split_(split), values_(whole.graph.value_count()) {
        for (size_t i = 0; i < whole.sources.size(); i++) values_[whole.graph.inputs()[i].value.id].input = i;
        for (size_t i = 0; i < nodes_.size(); i++)
            may_split_.push_back(nodes_[i].as<op::View>() || (!split.is_pinned[i] && has_share(split.homes[i])));
        regions_ = find_regions(whole, may_split_);
        parts_ = share_out(regions_.regions, split.shares);
        result_.has_part.assign(split.devices, std::vector<bool>(nodes_.size()));
    }

    Result<SplitModel> run() && {
        const std::vector<std::set<int>> devices = find_devices();
        size_t first_drafting = 0;
        for (size_t i = 0; i < nodes_.size(); i++) {
            if (const std::optional<RegionNode>& member = regions_.nodes[i])
                add_parts(i, *member);
            else
                for (const int device : devices[i]) add_whole(nodes_[i], device);
            SKIFF_TRY(graph().status());
            if (whole_.draft && i < whole_.draft->first_node) first_drafting = graph().nodes().size();
        }
        for (const Value& output : whole_.graph.outputs()) graph().add_output(whole_value(output, any_device));
        if (whole_.draft) result_.model.draft = {first_drafting, whole_value(whole_.draft->logits, any_device)};
        for (size_t i = 0; i < whole_.sources.size(); i++)
            if (const Value& input = whole_.graph.inputs()[i].value;
                is_plane(whole_.sources[i]) && values_[input.id].parts.empty())
                whole_value(input, any_device);
        result_.model.groups = whole_.groups;

        SKIFF_ASSIGN(result_.placement, place_nodes(result_.model, wishes_, split_.devices));
        result_.placement.side_by_side = !regions_.regions.empty();
        result_.placement.joint_sums = std::move(joint_sums_);
        if (!result_.placement.joint_sums.empty())
            for (const auto& share : split_.shares) result_.placement.joined.push_back(share.device);
        return std::move(result_);
    }

private:
    // What stands for a value of the whole model.
    struct Forms {
        std::optional<size_t> input;
        std::set<int> needed_on;  // whole
        bool is_result = false, is_routed_by = false;
        std::map<int, Value> copies;  // by device
        std::vector<Value> parts;     // or terms
    };

    Graph& graph() { return result_.model.graph; }
    bool has_share(int device) const {
        return std::ranges::count(split_.shares, device, &TensorSplit::Share::device) > 0;
    }

    bool is_light(const Node& node, std::span<const int> roots) const {
        if (node.as<op::MatMul>()) return values_[node.outputs[0].id].is_routed_by;
        if (node.as<op::ExpertMatMul>() || node.as<op::HeadMatMul>() || node.as<op::Gather>() ||
            node.as<op::NgramEmbedding>())
            return false;
        return std::ranges::none_of(node.inputs, [&](const Value& value) {
            const std::optional<size_t> input = value ? values_[roots[value.id]].input : std::nullopt;
            return input && is_plane(whole_.sources[*input]);
        });
    }

    // By node. It also notes where each value is needed whole.
    std::vector<std::set<int>> find_devices() {
        for (const Value& output : whole_.graph.outputs()) values_[output.id].is_result = true;
        if (whole_.draft) values_[whole_.draft->logits.id].is_result = true;
        const std::vector<int> roots = memory_roots(whole_.graph);
        std::vector<std::set<int>> devices(nodes_.size());
        for (size_t i = nodes_.size(); i-- > 0;) {
            const Node& node = nodes_[i];
            const Forms& output = values_[node.outputs[0].id];
            const bool is_view = node.as<op::View>() != nullptr;
            if (const std::optional<RegionNode>& member = regions_.nodes[i])
                for (const Part& part : parts_[member->region]) devices[i].insert(part.device);
            else if (is_view || (may_split_[i] && is_light(node, roots)))
                for (const Value& value : node.outputs)
                    for (const int device : values_[value.id].needed_on)
                        devices[i].insert(is_view || has_share(device) ? device : split_.homes[i]);
            if (devices[i].empty()) devices[i] = {is_view ? split_.shares[0].device : split_.homes[i]};
            for (const Value& value : node.inputs) {
                if (!value) continue;
                Forms& input = values_[value.id];
                input.needed_on.insert(devices[i].begin(), devices[i].end());
                input.is_result |= is_view && output.is_result;
                input.is_routed_by |= node.as<op::Route>() || (node.as<op::Elementwise>() && output.is_routed_by);
            }
        }
        return devices;
    }

    Value add_input(std::string name, TensorType type, InputSource source) {
        result_.model.sources.push_back(std::move(source));
        return graph().input(std::move(name), std::move(type));
    }

    // The copy on that device, if it has one.
    Value whole_value(const Value& value, int device) {
        Forms& forms = values_[value.id];
        if (forms.copies.empty() && forms.input)
            forms.copies[any_device] =
                add_input(whole_.graph.inputs()[*forms.input].name, value.type, whole_.sources[*forms.input]);
        const auto own = forms.copies.find(device);
        return (own != forms.copies.end() ? own : forms.copies.begin())->second;
    }

    Value part_of_value(const Value& value, int axis, std::span<const Part> parts, size_t index) {
        Forms& forms = values_[value.id];
        const Part& part = parts[index];
        const int64_t size = value.type.size(axis), start = part.start_in(size), length = part.length_in(size);
        if (!forms.parts.empty()) return forms.parts[index];
        if (!forms.input) {
            const Value slice = graph().slice(whole_value(value, part.device), axis, start, length);
            wishes_.resize(graph().nodes().size(), part.device);
            return slice;
        }
        const std::string& name = whole_.graph.inputs()[*forms.input].name;
        const InputSource& source = whole_.sources[*forms.input];
        TensorType type = value.type;
        if (const auto* pages = std::get_if<PageSource>(&source)) {
            for (const Part& each : parts) {
                type.shape[axis] = each.length_in(size);
                forms.parts.push_back(add_input(name, type, PageSource{pages->plane, pages->group, each.first > 0}));
            }
            return forms.parts[index];
        }
        Value& known = weight_parts_[{value.id, axis, start, length}];
        type.shape[axis] = length;
        if (!known)
            known = add_input(fmt::format("{}[{}:{}]", name, start, start + length), type,
                              loader_of_part(std::get<WeightLoader>(source), value.type, axis, part));
        return known;
    }

    std::vector<Value> apply(Op op, std::vector<Value> inputs, int device) {
        wishes_.push_back(device);
        return graph().apply_all(std::move(op), std::move(inputs));
    }

    void add_whole(const Node& node, int device) {
        std::vector<Value> inputs = node.inputs;
        for (Value& input : inputs)
            if (input) input = whole_value(input, device);
        const std::vector<Value> outputs = apply(node.op, std::move(inputs), device);
        for (size_t i = 0; i < outputs.size(); i++) values_[node.outputs[i].id].copies[device] = outputs[i];
    }

    void add_parts(size_t node_index, const RegionNode& member) {
        const Node& node = nodes_[node_index];
        const std::vector<Part>& parts = parts_[member.region];
        std::vector<Value> results;
        for (size_t index = 0; index < parts.size(); index++) {
            std::vector<Value> inputs = node.inputs;
            // One term brings the whole bias.
            if (node.as<op::ExpertMatMul>() && member.gives != RegionNode::parts && index > 0)
                inputs[op::ExpertMatMul::bias] = {};
            for (size_t slot = 0; slot < inputs.size(); slot++) {
                Value& input = inputs[slot];
                if (!input) continue;
                if (const int axis = member.input_axes[slot]; axis != undivided)
                    input = part_of_value(input, axis, parts, index);
                else if (const Forms& forms = values_[input.id]; !forms.parts.empty())
                    input = forms.parts[index];
                else
                    input = whole_value(input, parts[index].device);
            }
            const std::vector<Value> outputs =
                apply(op_for_part(node, member.output_axis, parts[index]), std::move(inputs), parts[index].device);
            if (outputs.empty()) return;
            results.push_back(outputs[0]);
            result_.has_part[parts[index].device][node_index] = true;
        }
        Forms& output = values_[node.outputs[0].id];
        if (member.gives == RegionNode::sum)
            add_sums(output, results, parts[0].device);
        else
            output.parts = std::move(results);
    }

    // Each device that needs the sum adds the terms itself, in one order.
    void add_sums(Forms& sum, const std::vector<Value>& terms, int first_device) {
        if (terms.size() == 1) {
            sum.copies[first_device] = terms[0];
            return;
        }
        Expression total = Expression::operand(0);
        for (int term = 1; term < std::ssize(terms); term++) total = total + Expression::operand(term);
        if (sum.needed_on.empty()) sum.needed_on = {first_device};
        const bool is_joint = split_.is_joined && terms.size() == split_.shares.size() && !sum.is_result &&
                              std::ranges::all_of(sum.needed_on, [&](int device) { return has_share(device); });
        for (const int device : sum.needed_on) {
            if (is_joint) joint_sums_.insert(graph().nodes().size());
            for (const Value& copy : apply(op::Elementwise{total}, terms, device)) sum.copies[device] = copy;
        }
    }

    const ModelGraph& whole_;
    const std::vector<Node>& nodes_;
    const TensorSplit& split_;
    std::vector<bool> may_split_;
    Regions regions_;
    std::vector<std::vector<Part>> parts_;  // by region
    std::vector<Forms> values_;             // by id
    std::map<std::tuple<int, int, int64_t, int64_t>, Value> weight_parts_;

    SplitModel result_;
    std::vector<int> wishes_;
    std::set<size_t> joint_sums_;
};

}  // namespace

Result<SplitModel> split_tensors(const ModelGraph& model, const TensorSplit& split) {
    SKIFF_TRY(model.graph.status());
    return TensorSplitter(model, split).run();
}

}  // namespace skiff
