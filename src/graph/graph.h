#pragma once

#include <string>
#include <vector>

#include "graph/ops.h"

namespace skiff {

// Values and the ops between them, in an order that can run. It holds no data and no addresses.
//
// Building never fails on the spot: the first error is kept in status(), and from then on every op gives an absent
// value. So a model reads as its formulas.
class Graph {
public:
    struct Input {
        std::string name;
        Value value;
    };

    // Weights, caches and step data alike. Bindings list them in the order of these calls.
    Value input(std::string name, TensorType type);
    void add_output(const Value& value);

    // Slots past the end of `inputs` are absent.
    Value apply(Op op, std::vector<Value> inputs);  // the first output
    // Every output; none after an error.
    std::vector<Value> apply_all(Op op, std::vector<Value> inputs);

    Value view(const Value& x, Shape shape) { return apply(op::View{std::move(shape)}, {x}); }
    Value map(Expression expression, std::vector<Value> operands) {
        return apply(op::Elementwise{std::move(expression)}, std::move(operands));
    }
    Value add(const Value& a, const Value& b) { return map(Expression::operand(0) + Expression::operand(1), {a, b}); }
    Value gather(const Value& table, const Value& indices) { return apply(op::Gather{}, {table, indices}); }
    Value matmul(const Value& x, const Value& weight) { return apply(op::MatMul{}, {x, weight}); }

    // These copy, and leave the first axis as it is. Negative axes count from the end.
    Value slice(const Value& x, int axis, int64_t first, int64_t count);
    Value permute(const Value& x, const std::vector<int>& order);  // axis i of the result is axis order[i] of x
    Value broadcast(const Value& x, const Shape& shape);           // repeats axes of size 1
    Value concat(std::vector<Value> parts, int axis);

    // Keeps an error from the code that builds the graph, unless there already is one.
    void set_error(Error error);
    const Status& status() const { return status_; }

    const std::vector<Input>& inputs() const { return inputs_; }
    const std::vector<Value>& outputs() const { return outputs_; }
    const std::vector<Node>& nodes() const { return nodes_; }
    int value_count() const { return value_count_; }  // ids lie below this

    // For passes: replaces the nodes. The new ones define every value that is still used, under its old id.
    void set_nodes(std::vector<Node> nodes) { nodes_ = std::move(nodes); }

private:
    Value new_value(TensorType type);

    std::vector<Input> inputs_;
    std::vector<Value> outputs_;
    std::vector<Node> nodes_;
    int value_count_ = 0;
    Status status_;
};

OutputTypes check(const Op& op, Inputs inputs);

// By value id: the value whose memory it lies in, through views and writes in place.
std::vector<int> memory_roots(const Graph& graph);

}  // namespace skiff
