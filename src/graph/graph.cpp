#include "graph/graph.h"

#include <algorithm>
#include <numeric>

#include "base/numeric.h"

namespace skiff {
namespace {

// Sizes come from files. Under this limit, their products with bounds and block sizes cannot overflow.
constexpr int64_t max_elements = int64_t{1} << 44;

Status validate(const TensorType& type) {
    if (type.shape.empty()) return fail("a tensor needs at least one axis");
    int64_t elements = 1;
    for (int axis = 0; axis < type.rank(); axis++) {
        const Dim& dim = type.shape[axis];
        if (dim.is_symbol() && axis > 0) return fail("{} has a symbol after its first axis", to_string(type));
        if (dim.is_symbol()) continue;
        if (dim.size < 1) return fail("{} has an empty axis", to_string(type));
        elements = checked_multiply(elements, dim.size).value_or(INT64_MAX);
        if (elements > max_elements) return fail("{} is too large", to_string(type));
    }
    const int block = info(type.format).block_elements;
    if (type.shape.back().bound({}) % block != 0)
        return fail("the rows of {} are not whole blocks of {}", to_string(type), block);
    return {};
}

template <class Kind>
size_t slot_count(const Kind&, size_t given) {
    if constexpr (requires { Kind::input_count; })
        return Kind::input_count;
    else
        return given;
}

// The copy that changes nothing.
op::Copy whole(const TensorType& type) {
    op::Copy copy;
    for (int64_t axis = 1, stride = type.inner_elements(); axis < type.rank(); axis++)
        copy.axes.push_back({type.shape[axis].size, stride /= type.shape[axis].size});
    return copy;
}

}  // namespace

OutputTypes check(const Op& op, Inputs inputs) {
    return std::visit([&](const auto& kind) { return kind.check(inputs); }, op);
}

std::vector<int> memory_roots(const Graph& graph) {
    std::vector<int> roots(graph.value_count());
    std::iota(roots.begin(), roots.end(), 0);
    for (const Node& node : graph.nodes())
        for (int i = 0; i < std::ssize(node.outputs); i++)
            if (const auto slot = aliased_input(node, i)) roots[node.outputs[i].id] = roots[node.inputs[*slot].id];
    return roots;
}

Value Graph::new_value(TensorType type) {
    if (const Status valid = validate(type); !valid) set_error(valid.error());
    return status_ ? Value{value_count_++, std::move(type)} : Value{};
}

Value Graph::input(std::string name, TensorType type) {
    if (const Status valid = validate(type); !valid) set_error(valid.error().within(name));
    Value value = new_value(std::move(type));
    if (value) inputs_.push_back({std::move(name), value});
    return value;
}

void Graph::add_output(const Value& value) {
    if (!value) set_error(fail("an output is missing"));
    if (status_) outputs_.push_back(value);
}

Value Graph::apply(Op op, std::vector<Value> inputs) {
    const std::vector<Value> outputs = apply_all(std::move(op), std::move(inputs));
    return outputs.empty() ? Value{} : outputs[0];
}

std::vector<Value> Graph::apply_all(Op op, std::vector<Value> inputs) {
    const size_t slots = std::visit([&](const auto& kind) { return slot_count(kind, inputs.size()); }, op);
    if (inputs.size() > slots) set_error(fail("{} takes {} inputs, not {}", op_name(op), slots, inputs.size()));
    if (!status_) return {};
    inputs.resize(slots);
    const OutputTypes types = check(op, inputs);
    if (!types) {
        set_error(types.error().within(op_name(op)));
        return {};
    }
    Node node = {std::move(op), std::move(inputs)};
    for (const TensorType& type : *types) node.outputs.push_back(new_value(type));
    if (!status_) return {};
    return nodes_.emplace_back(std::move(node)).outputs;
}

Value Graph::slice(const Value& x, int axis, int64_t first, int64_t count) {
    if (axis < 0) axis += x.type.rank();
    if (axis < 1 || axis >= x.type.rank() || first < 0 || count < 1 || count > x.type.size(axis) - first)
        set_error(fail("{} has no slice of {} from {} along axis {}", to_string(x.type), count, first, axis));
    if (!status_) return {};
    if (count == x.type.size(axis)) return x;
    op::Copy copy = whole(x.type);
    copy.axes[axis - 1].size = count;
    copy.offset = first * copy.axes[axis - 1].stride;
    return apply(copy, {x});
}

Value Graph::permute(const Value& x, const std::vector<int>& order) {
    std::vector<int> axes(x.type.rank());
    std::iota(axes.begin(), axes.end(), 0);
    if (!x || !std::ranges::is_permutation(order, axes) || order[0] != 0)
        set_error(fail("the order does not permute the later axes of {}", to_string(x.type)));
    if (!status_) return {};
    const op::Copy unchanged = whole(x.type);
    op::Copy copy;
    for (size_t axis = 1; axis < order.size(); axis++) copy.axes.push_back(unchanged.axes[order[axis] - 1]);
    return apply(copy, {x});
}

Value Graph::broadcast(const Value& x, const Shape& shape) {
    const auto fits = [](const Dim& from, const Dim& to) { return from == to || from == Dim(1); };
    if (!x || !std::ranges::equal(x.type.shape, shape, fits) || x.type.shape[0] != shape[0])
        set_error(fail("{} cannot be repeated to {}", to_string(x.type), to_string(shape)));
    if (!status_) return {};
    if (x.type.shape == shape) return x;
    op::Copy copy = whole(x.type);
    for (size_t axis = 1; axis < shape.size(); axis++)
        if (x.type.shape[axis] != shape[axis]) copy.axes[axis - 1] = {shape[axis].size, 0};
    return apply(copy, {x});
}

Value Graph::concat(std::vector<Value> parts, int axis) {
    if (axis < 0 && !parts.empty()) axis += parts[0].type.rank();
    return apply(op::Concat{axis}, std::move(parts));
}

void Graph::set_error(Error error) {
    if (status_) status_ = std::move(error);
}

}  // namespace skiff
