#include "graph/passes.h"

namespace skiff {
namespace {

Value expand(Graph& graph, const op::Norm& norm, Inputs inputs) {
    const Expression first = Expression::operand(0), second = Expression::operand(1);
    Value x = inputs[op::Norm::x];
    const auto width = static_cast<float>(x.type.width());
    if (norm.centered) x = graph.map(first - second / width, {x, graph.apply(op::Sum{}, {x})});

    std::vector<Value> operands = {x, graph.apply(op::Sum{}, {graph.map(first * first, {x})})};
    const auto add_operand = [&](const Value& value) {
        operands.push_back(value);
        return Expression::operand(static_cast<int>(operands.size()) - 1);
    };
    Expression result = first / sqrt(second / width + norm.epsilon);
    if (inputs[op::Norm::weight]) result = result * add_operand(inputs[op::Norm::weight]);
    if (inputs[op::Norm::bias]) result = result + add_operand(inputs[op::Norm::bias]);
    return graph.map(result, operands);
}

// Both kinds are x * sigmoid(z), because (1 + tanh(y)) / 2 = sigmoid(2y).
Value expand(Graph& graph, const op::Activation& activation, Inputs inputs) {
    if (activation.kind > op::Activation::gelu) return {};
    const Expression x = Expression::operand(0);
    const Expression z = activation.kind == op::Activation::silu ? x : 1.5957691216f * x * (1 + 0.044715f * x * x);
    const Expression result = x / (1 + exp(0 - z));
    if (!inputs[op::Activation::up]) return graph.map(result, {inputs[op::Activation::x]});
    return graph.map(result * Expression::operand(1), {inputs[op::Activation::x], inputs[op::Activation::up]});
}

// Absent for a primitive.
Value expand(Graph& graph, const Node& node) {
    if (const auto* norm = node.as<op::Norm>()) return expand(graph, *norm, node.inputs);
    if (const auto* activation = node.as<op::Activation>()) return expand(graph, *activation, node.inputs);
    return {};
}

}  // namespace

void decompose(Graph& graph, const Claims& claims) {
    const std::vector<Node> original = graph.nodes();
    std::vector<Node> nodes;
    for (const Node& node : original) {
        graph.set_nodes({});
        if (node.as<op::View>() || claims(node) || !expand(graph, node)) {
            nodes.push_back(node);
            continue;
        }
        nodes.insert(nodes.end(), graph.nodes().begin(), graph.nodes().end());
        nodes.back().outputs = node.outputs;
    }
    graph.set_nodes(std::move(nodes));
}

}  // namespace skiff
