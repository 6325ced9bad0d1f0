#include <cmath>

#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

Results formula(Call& call, const Expression& expression) {
    std::vector<Array> operands(call.input_count());
    for (size_t i = 0; i < operands.size(); i++) operands[i] = call.input(i);
    return one(map(expression, operands));
}

template <op::Activation::Kind KIND>
Results activation(Call& call) {
    const Array x = call.input(0);
    return one(arrays::apply(call.graph(), op::Activation{KIND}, {x.rows()}, x.sizes()));
}

// These keep NaN, which min() and max() would not.
Expression clamped(const Expression& x, float low, float high) {
    return where(less(x, low), low, where(less(high, x), high, x));
}
Expression by_sign(const Expression& positive, const Expression& otherwise) {
    return where(less_equal(in0, 0), otherwise, positive);
}

Expression hard_sigmoid() { return clamped((in0 + 3) / 6, 0, 1); }

Expression rounded() {
    const Expression whole = floor(abs(in0));
    return sign(in0) * (whole + less_equal(0.5f, abs(in0) - whole));
}

Results clamp(Call& call) {
    const float low = call.number("low", -INFINITY), high = call.number("high", INFINITY);
    if (!(low <= high)) return fail("low is {} and high is {}", low, high);
    return formula(call, clamped(in0, low, high));
}

Results xielu(Call& call) {
    const float positive = call.number("alpha_p"), negative = call.number("alpha_n"), beta = call.number("beta", 0.5f);
    const Expression below = (exp_minus_one(min(in0, call.number("epsilon", -1e-6f))) - in0) * negative;
    return formula(call, by_sign(positive * in0 * in0, below) + beta * in0);
}

constexpr Definition elementwise_definitions[] = {
    {"abs", 1, 1, 0, [](Call& call) { return formula(call, abs(in0)); }},
    {"sign", 1, 1, 0, [](Call& call) { return formula(call, sign(in0)); }},
    {"negative", 1, 1, 0, [](Call& call) { return formula(call, -1 * in0); }},
    {"square", 1, 1, 0, [](Call& call) { return formula(call, in0 * in0); }},
    {"sqrt", 1, 1, 0, [](Call& call) { return formula(call, sqrt(in0)); }},
    {"exp", 1, 1, 0, [](Call& call) { return formula(call, exp(in0)); }},
    {"expm1", 1, 1, 0, [](Call& call) { return formula(call, exp_minus_one(in0)); }},
    {"log", 1, 1, 0, [](Call& call) { return formula(call, log(in0)); }},
    {"sin", 1, 1, 0, [](Call& call) { return formula(call, sin(in0)); }},
    {"cos", 1, 1, 0, [](Call& call) { return formula(call, cos(in0)); }},
    {"tanh", 1, 1, 0, [](Call& call) { return formula(call, tanh(in0)); }},
    {"floor", 1, 1, 0, [](Call& call) { return formula(call, floor(in0)); }},
    {"ceil", 1, 1, 0, [](Call& call) { return formula(call, -1 * floor(-1 * in0)); }},
    {"round", 1, 1, 0, [](Call& call) { return formula(call, rounded()); }},
    {"trunc", 1, 1, 0, [](Call& call) { return formula(call, sign(in0) * floor(abs(in0))); }},
    {"detach", 1, 1, 0, [](Call& call) { return formula(call, detach(in0)); }},
    {"clamp", 1, 1, 0, clamp},

    {"sigmoid", 1, 1, 0, [](Call& call) { return formula(call, sigmoid(in0)); }},
    {"softplus", 1, 1, 0, [](Call& call) { return formula(call, softplus(in0)); }},
    {"relu", 1, 1, 0, [](Call& call) { return formula(call, by_sign(in0, 0)); }},
    {"leaky_relu", 1, 1, 0, [](Call& call) { return formula(call, by_sign(in0, in0 * call.number("slope", 0.01f))); }},
    {"elu", 1, 1, 0, [](Call& call) { return formula(call, by_sign(in0, exp_minus_one(in0))); }},
    {"hard_sigmoid", 1, 1, 0, [](Call& call) { return formula(call, hard_sigmoid()); }},
    {"hard_swish", 1, 1, 0, [](Call& call) { return formula(call, in0 * hard_sigmoid()); }},
    {"xielu", 1, 1, 0, xielu},
    {"silu", 1, 1, 0, activation<op::Activation::silu>},
    {"gelu", 1, 1, 0, activation<op::Activation::gelu_erf>},
    {"gelu_tanh", 1, 1, 0, activation<op::Activation::gelu>},
    {"gelu_quick", 1, 1, 0, activation<op::Activation::gelu_quick>},

    {"add", 2, 2, 0, [](Call& call) { return formula(call, in0 + in1); }},
    {"subtract", 2, 2, 0, [](Call& call) { return formula(call, in0 - in1); }},
    {"multiply", 2, 2, 0, [](Call& call) { return formula(call, in0 * in1); }},
    {"divide", 2, 2, 0, [](Call& call) { return formula(call, in0 / in1); }},
    {"minimum", 2, 2, 0, [](Call& call) { return formula(call, min(in0, in1)); }},
    {"maximum", 2, 2, 0, [](Call& call) { return formula(call, max(in0, in1)); }},
    {"less", 2, 2, 0, [](Call& call) { return formula(call, less(in0, in1)); }},
    {"less_equal", 2, 2, 0, [](Call& call) { return formula(call, less_equal(in0, in1)); }},
    {"equal", 2, 2, 0, [](Call& call) { return formula(call, equal(in0, in1)); }},
    {"where", 3, 3, 0, [](Call& call) { return formula(call, where(in0, in1, in2)); }},
};

}  // namespace

std::span<const Definition> elementwise_ops() { return elementwise_definitions; }

}  // namespace skiff::tensor
