#include "graph/arrays/array.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/numeric.h"

namespace skiff::arrays {
namespace {

// The same walk in the fewest axes, since each costs a kernel a division.
op::Copy joined(const op::Copy& walk) {
    op::Copy result = {{}, walk.offset};
    for (const auto& [size, stride] : walk.axes) {
        if (size == 1) continue;
        const auto together = result.axes.empty() ? std::nullopt : checked_multiply(result.axes.back().size, size);
        if (together && size > 0 && checked_multiply(size, stride) == result.axes.back().stride)
            result.axes.back() = {*together, stride};
        else
            result.axes.push_back({size, stride});
    }
    if (result.axes.empty()) result.axes.push_back({1, 1});
    return result;
}

Sizes sizes_of(const op::Copy& walk) {
    Sizes sizes(walk.axes.size());
    std::ranges::transform(walk.axes, sizes.begin(), &op::Copy::Axis::size);
    return sizes;
}

bool reads_all_in_order(const op::Copy& walk, int64_t elements) {
    return walk.offset == 0 && walk.axes.size() == 1 && walk.axes[0].size == elements && walk.axes[0].stride == 1;
}

std::vector<op::Copy::Axis> dense_axes(const Sizes& sizes) {
    std::vector<op::Copy::Axis> axes(sizes.size());
    for (size_t axis = 0; axis < sizes.size(); axis++)
        axes[axis] = {sizes[axis], count_of(std::span(sizes).subspan(axis + 1))};
    return axes;
}

Array places_around(const Array& places, int axis) {
    return places.rank() == 1 ? places.reshape({1, places.size(0), 1}) : places.around(axis);
}

}  // namespace

int64_t count_of(std::span<const int64_t> sizes) {
    int64_t count = 1;
    for (const int64_t size : sizes) count = checked_multiply(count, size).value_or(INT64_MAX);
    return count;
}

Shape shape_of(const Sizes& sizes) { return sizes.empty() ? Shape{1} : Shape(sizes.begin(), sizes.end()); }

std::string to_string(const Sizes& sizes) { return fmt::format("[{}]", fmt::join(sizes, ", ")); }

Array::Array(Graph& graph, const Value& value) : graph_(&graph), value_(value) {
    for (int axis = 0; axis < value.type.rank(); axis++) sizes_.push_back(value.type.size(axis));
}

Array::Array(Graph& graph, const Value& value, Sizes sizes) : graph_(&graph), value_(value), sizes_(std::move(sizes)) {
    if (value_ && value_.type.shape != shape_of(sizes_)) value_ = graph.view(value_, shape_of(sizes_));
    if (!value_) std::ranges::fill(sizes_, 1);
}

int Array::index_of(int axis) const {
    SKIFF_ASSERT(axis >= -rank() && axis < rank());
    return axis < 0 ? axis + rank() : axis;
}

Sizes Array::sizes_with(int axis, int64_t size) const {
    Sizes sizes = sizes_;
    sizes[index_of(axis)] = size;
    return sizes;
}

Array Array::rows() const {
    const int64_t width = sizes_.empty() ? 1 : sizes_.back();
    return reshape({elements() / width, width});
}

Array Array::around(int axis) const {
    const std::span all(sizes_);
    return reshape({count_of(all.first(index_of(axis))), size(axis), count_of(all.subspan(index_of(axis) + 1))});
}

Array Array::floats() const {
    if (format() == Format::f32) return *this;
    if (format() == Format::i32) return apply(*graph_, op::Convert{}, {*this}, sizes_);
    const Array table = rows();
    return apply(*graph_, op::Gather{}, {table, to_integers(iota(*graph_, table.size(0)))}, sizes_);
}

std::vector<op::Copy::Axis> Array::axes() const { return dense_axes(sizes_); }

Array Array::strided(const op::Copy& walk) const {
    const op::Copy copy = joined(walk);
    if (reads_all_in_order(copy, elements())) return reshape(sizes_of(walk));
    return apply(*graph_, copy, {reshape({1, elements()})}, sizes_of(walk));
}

Array Array::folded(const op::Copy& walk, Sizes sizes) const {
    const op::Fold fold = {joined(walk), count_of(sizes)};
    if (reads_all_in_order(fold.copy, fold.elements)) return reshape(std::move(sizes));
    Sizes parts = sizes_of(fold.copy);
    parts.insert(parts.begin(), 1);
    return apply(*graph_, fold, {reshape(parts)}, std::move(sizes));
}

Array Array::permute(const std::vector<int>& order) const {
    const std::vector<op::Copy::Axis> own = axes();
    op::Copy walk;
    for (const int axis : order) walk.axes.push_back(own[index_of(axis)]);
    return strided(walk);
}

Array Array::swap_axes(int first, int second) const {
    op::Copy walk = {axes()};
    std::swap(walk.axes[index_of(first)], walk.axes[index_of(second)]);
    return strided(walk);
}

Array Array::slice(int axis, int64_t first, int64_t count, int64_t step) const {
    op::Copy walk = {axes()};
    op::Copy::Axis& cut = walk.axes[index_of(axis)];
    walk.offset = first * cut.stride;
    cut = {count, count > 1 ? cut.stride * step : 0};
    return strided(walk);
}

Array Array::flip(int axis) const {
    return take(axis, iota(*graph_, size(axis)).map(static_cast<float>(size(axis) - 1) - in0));
}

Array Array::broadcast(const Sizes& sizes) const {
    op::Copy walk = {axes()};
    bool fits = sizes.size() >= sizes_.size();
    if (fits) walk.axes.insert(walk.axes.begin(), sizes.size() - sizes_.size(), {1, 0});
    for (size_t axis = 0; fits && axis < sizes.size(); axis++) {
        if (walk.axes[axis].size == 1) walk.axes[axis] = {sizes[axis], 0};
        fits = walk.axes[axis].size == sizes[axis];
    }
    if (fits) return strided(walk);
    graph_->set_error(fail("{} does not broadcast to {}", to_string(sizes_), to_string(sizes)));
    return {*graph_, {}, sizes};
}

Array Array::pad(const Sizes& before, const Sizes& after) const {
    Sizes padded = sizes_;
    for (int axis = 0; axis < rank(); axis++) padded[axis] += before[axis] + after[axis];
    if (count_of(padded) == INT64_MAX) graph_->set_error(fail("{} is too large", to_string(padded)));
    if (!graph_->status()) return {*graph_, {}, padded};
    op::Copy inside = {dense_axes(padded)};
    for (int axis = 0; axis < rank(); axis++) {
        inside.offset += before[axis] * inside.axes[axis].stride;
        inside.axes[axis].size = sizes_[axis];
    }
    return folded(inside, padded);
}

Array Array::pad(int axis, int64_t before, int64_t after) const {
    Sizes leading(rank()), trailing(rank());
    leading[index_of(axis)] = before;
    trailing[index_of(axis)] = after;
    return pad(leading, trailing);
}

Array Array::reduce(const Op& op, const std::vector<int>& axes) const {
    Sizes kept = sizes_;
    for (const int axis : axes) kept[index_of(axis)] = 1;
    const int64_t results = count_of(kept);
    if (results == elements()) return *this;
    std::vector<int> order(rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_partition(order, [&](int axis) { return kept[axis] == sizes_[axis]; });
    return apply(*graph_, op, {permute(order).reshape({results, elements() / results})}, kept);
}

Array Array::sum_to(const Sizes& sizes) const {
    std::vector<int> repeated;
    for (int back = 1; back <= rank(); back++)
        if (back > std::ssize(sizes) || sizes.end()[-back] == 1) repeated.push_back(-back);
    return sum(repeated).reshape(sizes);
}

Array Array::take(int axis, const Array& places) const {
    const Array list = places_around(places, axis);
    return apply(*graph_, op::Take{}, {around(axis), list}, sizes_with(axis, list.size(1)));
}

Array Array::scatter_add(int axis, const Array& places, int64_t size) const {
    return apply(*graph_, op::ScatterAdd{size}, {around(axis), places_around(places, axis)}, sizes_with(axis, size));
}

Array Array::map(const Expression& formula) const { return arrays::map(formula, {*this}); }

Array apply(Graph& graph, Op op, const std::vector<Array>& inputs, Sizes sizes) {
    std::vector<Value> values(inputs.size());
    std::ranges::transform(inputs, values.begin(), &Array::value);
    return {graph, graph.apply(std::move(op), std::move(values)), std::move(sizes)};
}

Array map(const Expression& formula, const std::vector<Array>& operands) {
    Graph& graph = operands[0].graph();
    Sizes sizes;
    std::vector<Value> used;
    std::vector<Expression> renumbered;
    for (const Array& operand : operands) {
        if (operand.rank() > std::ssize(sizes)) sizes.insert(sizes.begin(), operand.rank() - sizes.size(), 1);
        for (int back = 1; back <= operand.rank(); back++) {
            int64_t& size = sizes.end()[-back];
            if (size == 1) size = operand.size(-back);
            if (operand.size(-back) != 1 && operand.size(-back) != size)
                graph.set_error(fail("the shapes do not broadcast"));
        }
        const Expression::Term use = {Expression::Function::operand, static_cast<int>(renumbered.size())};
        renumbered.push_back(Expression::operand(static_cast<int>(used.size())));
        if (std::ranges::count(formula.terms(), use) > 0) used.push_back(operand.value());
    }
    if (!graph.status()) return {graph, {}, sizes};
    // A formula of constants still needs an operand to run over.
    const Array result(graph, used.empty() ? graph.map(where(in0, 0, formula), {iota(graph, 1).value()})
                                           : graph.map(formula.substitute(renumbered), used));
    return result.elements() == count_of(sizes) ? result.reshape(sizes) : result.broadcast(sizes);
}

Array concat(const std::vector<Array>& parts, int axis) {
    constexpr size_t most_at_once = 6;  // some GPU APIs bind only eight buffers
    if (parts.size() == 1) return parts[0];
    std::vector<Array> runs;
    int64_t total = 0;
    const size_t run = ceil_div(std::ssize(parts), most_at_once);
    for (size_t first = 0; first < parts.size(); first += run) {
        const Array part = concat({parts.begin() + first, parts.begin() + std::min(parts.size(), first + run)}, axis);
        const Array split = part.around(axis);
        runs.push_back(split.reshape({split.size(0), split.size(1) * split.size(2)}));
        total += part.size(axis);
    }
    return apply(parts[0].graph(), op::Concat{1}, runs, parts[0].sizes_with(axis, total));
}

Array iota(Graph& graph, int64_t size) { return apply(graph, op::Iota{size}, {}, {size}); }

Array full(Graph& graph, const Sizes& sizes, float value) {
    return iota(graph, 1).reshape({}).map(where(in0, 0, value)).broadcast(sizes);
}

Array to_integers(const Array& x) {
    return x.format() == Format::i32 ? x : apply(x.graph(), op::Convert{}, {x}, x.sizes());
}

Array linear(const Array& x, const Array& weight) {
    return apply(x.graph(), op::MatMul{}, {x.rows(), weight}, x.sizes_with(-1, weight.size(0)));
}

Array linear_by_head(const Array& x, const Array& weight) {
    return apply(x.graph(), op::HeadMatMul{}, {x, weight}, x.sizes_with(-1, weight.size(1)));
}

}  // namespace skiff::arrays
