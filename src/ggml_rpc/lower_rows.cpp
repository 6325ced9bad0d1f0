// Ops on single elements and on rows.
#include <algorithm>
#include <cmath>

#include "ggml_rpc/lowering.h"

namespace skiff::ggml_rpc {
namespace {

using op::Activation;

// For an op whose result has the sizes of its first source.
Result<Value> read_alike(SegmentBuilder& builder, const ClientNode& node) {
    SKIFF_TRY(expect_sizes(node.result, "the result", node.source(0).sizes));
    return builder.read(node.source(0));
}

// ggml says a norm with a weight as two ops. As one, it can be fused into the products that read it.
Value with_norm_weight(Graph& graph, const Value& x, const Value& weight) {
    if (!x || !weight || weight.type.shape != Shape{x.type.width()}) return {};
    for (const Node& node : graph.nodes()) {
        if (node.outputs[0].id == x.id && node.as<op::Norm>() && !node.inputs[op::Norm::weight])
            return graph.apply(*node.as<op::Norm>(), {node.inputs[op::Norm::x], weight});
    }
    return {};
}

Status lower_arithmetic(SegmentBuilder& builder, const ClientNode& node) {
    SKIFF_ASSIGN(const Value left, read_alike(builder, node));
    const Value right = builder.read_repeated(node.source(1), node.result);
    const Expression a = Expression::operand(0), b = Expression::operand(1);
    const Expression formula = node.op == "MUL" ? a * b : node.op == "DIV" ? a / b : node.op == "SUB" ? a - b : a + b;
    const Value weighted = node.op == "MUL" ? with_norm_weight(builder.graph(), left, right) : Value{};
    builder.write(node.result, weighted ? weighted : builder.graph().map(formula, {left, right}));
    return {};
}

Expression formula_for(const ClientNode& node) {
    const Expression x = Expression::operand(0);
    Expression hard_sigmoid = min(max((x + 3) / 6, 0), 1);
    const float first = node.real_parameter(0), second = node.real_parameter(1);
    if (node.op == "SCALE") return second == 0 ? x * first : x * first + second;
    if (node.op == "CLAMP") {
        const Expression capped = second == INFINITY ? x * 1 : min(x, second);
        return first == -INFINITY ? capped : max(capped, first);
    }
    if (node.op == "LEAKY_RELU") return max(x, 0) + first * min(x, 0);
    if (node.op == "SQR") return x * x;
    if (node.op == "SQRT") return sqrt(x);
    if (node.op == "LOG") return log(x);
    if (node.op == "EXP") return exp(x);
    if (node.op == "ABS") return abs(x);
    if (node.op == "SGN") return sign(x);
    if (node.op == "NEG") return x * -1;
    if (node.op == "STEP") return max(sign(x), 0);
    if (node.op == "TANH") return tanh(x);
    if (node.op == "ELU") return max(x, 0) + (exp(min(x, 0)) - 1);
    if (node.op == "SIGMOID") return sigmoid(x);
    if (node.op == "SOFTPLUS") return softplus(x);
    if (node.op == "HARDSWISH") return x * hard_sigmoid;
    SKIFF_ASSERT(node.op == "HARDSIGMOID");
    return hard_sigmoid;
}

Status lower_function(SegmentBuilder& builder, const ClientNode& node) {
    SKIFF_ASSIGN(const Value x, read_alike(builder, node));
    builder.write(node.result, builder.graph().map(formula_for(node), {x}));
    return {};
}

template <Activation::Kind KIND>
Status lower_activation(SegmentBuilder& builder, const ClientNode& node) {
    SKIFF_ASSIGN(const Value x, read_alike(builder, node));
    builder.write(node.result, builder.graph().apply(Activation{KIND}, {x}));
    return {};
}

Status lower_gate(SegmentBuilder& builder, const ClientNode& node, Activation activation) {
    Tensor gate = node.source(0), up = node.sources[1].value_or(gate);
    if (!node.sources[1]) {
        const int64_t half = gate.width() / 2;
        if (half == 0 || is_quantized(gate.format)) return fail("{} has no halves", to_string(gate));
        const bool is_swapped = node.parameters[1] != 0;
        gate = gate.part(0, is_swapped ? half : 0, half);
        up = up.part(0, is_swapped ? 0 : half, half);
    }
    SKIFF_TRY(expect_sizes(gate, "the gate", node.result.sizes));
    SKIFF_TRY(expect_sizes(up, "its partner", node.result.sizes));
    if (activation.is_clamped()) activation.limit = node.real_parameter(3);
    if (activation.kind == Activation::swiglu_oai) activation.alpha = node.real_parameter(2);
    builder.write(node.result, builder.graph().apply(activation, {builder.read(gate), builder.read(up)}));
    return {};
}

template <Activation::Kind KIND>
Status lower_gated(SegmentBuilder& builder, const ClientNode& node) {
    return lower_gate(builder, node, {KIND});
}

Status lower_norm(SegmentBuilder& builder, const ClientNode& node) {
    SKIFF_ASSIGN(const Value x, read_alike(builder, node));
    builder.write(node.result, builder.graph().apply(op::Norm{node.real_parameter(0), node.op == "NORM"}, {x}));
    return {};
}

Status lower_l2_norm(SegmentBuilder& builder, const ClientNode& node) {
    SKIFF_ASSIGN(const Value x, read_alike(builder, node));
    Graph& graph = builder.graph();
    const Expression a = Expression::operand(0), b = Expression::operand(1);
    const Value squares = graph.apply(op::Sum{}, {graph.map(a * a, {x})});
    builder.write(node.result, graph.map(a / max(sqrt(b), node.real_parameter(0)), {x, squares}));
    return {};
}

Status lower_row_sum(SegmentBuilder& builder, const ClientNode& node) {
    const Tensor& x = node.source(0);
    SKIFF_TRY(expect_sizes(node.result, "the result", {1, x.sizes[1], x.sizes[2], x.sizes[3]}));
    Value sum = builder.graph().apply(op::Sum{}, {builder.read(x)});
    if (node.op == "MEAN") sum = builder.graph().map(Expression::operand(0) / static_cast<float>(x.width()), {sum});
    builder.write(node.result, sum);
    return {};
}

constexpr Lowering row_ops[] = {
    {"ADD", 2, lower_arithmetic},
    {"ADD1", 2, lower_arithmetic},
    {"SUB", 2, lower_arithmetic},
    {"MUL", 2, lower_arithmetic},
    {"DIV", 2, lower_arithmetic},
    {"SCALE", 1, lower_function},
    {"CLAMP", 1, lower_function},
    {"LEAKY_RELU", 1, lower_function},
    {"SQR", 1, lower_function},
    {"SQRT", 1, lower_function},
    {"LOG", 1, lower_function},
    {"EXP", 1, lower_function},
    {"ABS", 1, lower_function},
    {"SGN", 1, lower_function},
    {"NEG", 1, lower_function},
    {"STEP", 1, lower_function},
    {"TANH", 1, lower_function},
    {"ELU", 1, lower_function},
    {"SIGMOID", 1, lower_function},
    {"SOFTPLUS", 1, lower_function},
    {"HARDSWISH", 1, lower_function},
    {"HARDSIGMOID", 1, lower_function},
    {"RELU", 1, lower_activation<Activation::relu>},
    {"SILU", 1, lower_activation<Activation::silu>},
    {"GELU", 1, lower_activation<Activation::gelu>},
    {"GELU_ERF", 1, lower_activation<Activation::gelu_erf>},
    {"GELU_QUICK", 1, lower_activation<Activation::gelu_quick>},
    {"REGLU", 1, lower_gated<Activation::relu>},
    {"SWIGLU", 1, lower_gated<Activation::silu>},
    {"GEGLU", 1, lower_gated<Activation::gelu>},
    {"GEGLU_ERF", 1, lower_gated<Activation::gelu_erf>},
    {"GEGLU_QUICK", 1, lower_gated<Activation::gelu_quick>},
    {"SWIGLU_OAI", 1, lower_gated<Activation::swiglu_oai>},
    {"SWIGLU_CLAMP", 1, lower_gated<Activation::swiglu_clamp>},
    {"NORM", 1, lower_norm},
    {"RMS_NORM", 1, lower_norm},
    {"L2_NORM", 1, lower_l2_norm},
    {"SUM_ROWS", 1, lower_row_sum},
    {"MEAN", 1, lower_row_sum},
};

}  // namespace

std::span<const Lowering> row_lowerings() { return row_ops; }

}  // namespace skiff::ggml_rpc
