#include "graph/arrays/convolution.h"
#include "graph/arrays/softmax.h"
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

// The normal distribution's share above |x|, within 2e-7 (Abramowitz and Stegun, 7.1.26).
Expression normal_tail(const Expression& x) {
    const Expression t = 1 / (1 + 0.2316419f * abs(x));
    Expression series = 0.5307027145f;
    for (const float coefficient : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f})
        series = series * t + coefficient;
    return series * t * exp(-0.5f * x * x);
}

Expression activate(const op::Activation& activation, const Expression& x) {
    switch (activation.kind) {
        case op::Activation::silu:
        case op::Activation::swiglu_clamp: return x * sigmoid(x);
        // (1 + tanh(y)) / 2 = sigmoid(2y)
        case op::Activation::gelu: return x * sigmoid(1.5957691216f * x * (1 + 0.044715f * x * x));
        case op::Activation::relu: return max(x, 0);
        case op::Activation::gelu_erf: return max(x, 0) - abs(x) * normal_tail(x);
        case op::Activation::gelu_quick: return x * sigmoid(1.702f * x);
        case op::Activation::swiglu_oai: break;
    }
    return x * sigmoid(activation.alpha * x);
}

Value expand(Graph& graph, const op::Activation& activation, Inputs inputs) {
    const Value &x = inputs[op::Activation::x], &up = inputs[op::Activation::up];
    return up ? graph.map(formula_of(activation, true), {x, up}) : graph.map(formula_of(activation, false), {x});
}

Value expand(Graph& graph, const op::WeightedSum& /*sum*/, Inputs inputs) {
    const Shape& shape = inputs[op::WeightedSum::x].type.shape;
    const Value terms = graph.map(Expression::operand(0) * Expression::operand(1),
                                  {graph.permute(inputs[op::WeightedSum::x], {0, 2, 1}),
                                   graph.view(inputs[op::WeightedSum::mix], {shape[0], 1, shape[1]})});
    const Value sum = graph.view(graph.apply(op::Sum{}, {terms}), {shape[0], shape[2]});
    return inputs[op::WeightedSum::residual] ? graph.add(inputs[op::WeightedSum::residual], sum) : sum;
}

std::vector<arrays::Array> arrays_of(Graph& graph, Inputs inputs) {
    std::vector<arrays::Array> all;
    for (const Value& input : inputs) all.emplace_back(graph, input);
    return all;
}

}  // namespace

Value expand(Graph& graph, const Node& node) {
    if (const auto* norm = node.as<op::Norm>()) return expand(graph, *norm, node.inputs);
    if (const auto* activation = node.as<op::Activation>()) return expand(graph, *activation, node.inputs);
    if (const auto* sum = node.as<op::WeightedSum>()) return expand(graph, *sum, node.inputs);
    arrays::Array result;
    if (const auto* convolution = node.as<op::Convolution>())
        result = arrays::expand(*convolution, {graph, node.inputs[op::Convolution::x]},
                                {graph, node.inputs[op::Convolution::weight]});
    if (const auto* attention = node.as<op::DenseAttention>())
        result = arrays::expand(*attention, arrays_of(graph, node.inputs));
    return result ? graph.view(result.value(), node.outputs[0].type.shape) : Value{};
}

Expression formula_of(const op::Activation& activation, bool is_gated) {
    Expression x = Expression::operand(0), up = Expression::operand(1);
    if (!is_gated) return activate(activation, x);
    if (activation.is_clamped()) {
        x = min(x, activation.limit);
        up = min(max(up, -activation.limit), activation.limit);
    }
    if (activation.kind == op::Activation::swiglu_oai) up = up + 1;
    return activate(activation, x) * up;
}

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
