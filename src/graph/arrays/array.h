// Values of constant shapes, with the operations of an array library. Unlike in a Graph, every axis is alike, and there
// may be none.
#pragma once

#include "graph/graph.h"

namespace skiff::arrays {

using Sizes = std::vector<int64_t>;

int64_t count_of(std::span<const int64_t> sizes);  // INT64_MAX if there are more
Shape shape_of(const Sizes& sizes);
std::string to_string(const Sizes& sizes);

// The operands of an Expression.
inline const Expression in0 = Expression::operand(0), in1 = Expression::operand(1), in2 = Expression::operand(2),
                        in3 = Expression::operand(3);

// Errors go to the graph. An array that comes after one is absent, and has sizes of 1. Axes must exist, and negative
// ones count from the end.
class Array {
public:
    Array() = default;
    Array(Graph& graph, const Value& value);
    Array(Graph& graph, const Value& value, Sizes sizes);  // its elements in that shape

    explicit operator bool() const { return static_cast<bool>(value_); }
    Graph& graph() const { return *graph_; }
    const Value& value() const { return value_; }
    Format format() const { return value_.type.format; }
    const Sizes& sizes() const { return sizes_; }
    int rank() const { return static_cast<int>(sizes_.size()); }
    int index_of(int axis) const;
    int64_t size(int axis) const { return sizes_[index_of(axis)]; }
    int64_t elements() const { return count_of(sizes_); }
    Sizes sizes_with(int axis, int64_t size) const;

    // These take any format.
    Array reshape(Sizes sizes) const { return {*graph_, value_, std::move(sizes)}; }
    Array rows() const;            // as a matrix, with its last axis
    Array around(int axis) const;  // [all before it, the axis, all after it]
    Array floats() const;

    // One for each axis, which read it as it is.
    std::vector<op::Copy::Axis> axes() const;
    // Element `offset` plus the strides' sum, counted in the flat array.
    Array strided(const op::Copy& walk) const;
    // The adjoint of that, for a walk through an array of `sizes`.
    Array folded(const op::Copy& walk, Sizes sizes) const;

    Array permute(const std::vector<int>& order) const;
    Array swap_axes(int first, int second) const;
    Array slice(int axis, int64_t first, int64_t count, int64_t step = 1) const;
    Array flip(int axis) const;
    Array broadcast(const Sizes& sizes) const;                 // as in NumPy
    Array pad(const Sizes& before, const Sizes& after) const;  // with zeros; each has an entry for every axis
    Array pad(int axis, int64_t before, int64_t after) const;

    // The axes stay, with size 1.
    Array sum(const std::vector<int>& axes) const { return reduce(op::Sum{}, axes); }
    Array max(const std::vector<int>& axes) const { return reduce(op::Maximum{}, axes); }
    Array sum_to(const Sizes& sizes) const;  // the adjoint of broadcast()

    // With `places` of one axis for all, or of this rank for each. Its other axes are then this array's.
    Array take(int axis, const Array& places) const;
    Array scatter_add(int axis, const Array& places, int64_t size) const;

    Array map(const Expression& formula) const;

private:
    Array reduce(const Op& op, const std::vector<int>& axes) const;

    Graph* graph_ = nullptr;
    Value value_;
    Sizes sizes_;
};

// The op's first output, seen with these sizes. Absent arrays are absent inputs.
Array apply(Graph& graph, Op op, const std::vector<Array>& inputs, Sizes sizes);
// The operands broadcast. The formula need not use them all.
Array map(const Expression& formula, const std::vector<Array>& operands);
Array concat(const std::vector<Array>& parts, int axis);

Array iota(Graph& graph, int64_t size);
Array full(Graph& graph, const Sizes& sizes, float value);
Array to_integers(const Array& x);

// x[.., K] by weight[N, K] of any format -> [.., N].
Array linear(const Array& x, const Array& weight);
// x[T, H, K] by weight[H, N, K] of any format -> [T, H, N].
Array linear_by_head(const Array& x, const Array& weight);

}  // namespace skiff::arrays
