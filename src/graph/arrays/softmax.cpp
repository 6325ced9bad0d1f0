#include "graph/arrays/softmax.h"

#include <cmath>

namespace skiff::arrays {
namespace {

// What is taken off before the exponential. It changes no result, and so has no gradient.
Expression shift_for(const Expression& greatest) { return detach(where(equal(greatest, -INFINITY), 0, greatest)); }
Expression share_of(const Expression& total) { return 1 / where(equal(total, 0), 1, total); }

Array log_of_total(const Array& x, int axis, const Array& shift) {
    return map(exp(in0 - in1), {x, shift}).sum({axis}).map(log(in0));
}

Sizes without_last(const Array& x) { return {x.sizes().begin(), x.sizes().end() - 1}; }

// Of scores[T, G, B, Hkv, S], where query head h * G + g reads key head h.
Array masked_scores(const op::DenseAttention& attention, const Array& scores, const Array& bias) {
    Graph& graph = scores.graph();
    const int64_t tokens = scores.size(0), length = scores.size(4);
    std::vector<Array> operands = {scores};
    const auto operand = [&](Array array) {
        operands.push_back(std::move(array));
        return Expression::operand(static_cast<int>(operands.size()) - 1);
    };
    Expression score = in0 * attention.scale;
    if (attention.soft_cap != 0) score = tanh(score / attention.soft_cap) * attention.soft_cap;
    if (bias) {
        const bool by_head = bias.size(1) > 1;
        const Sizes split = {bias.size(0), by_head ? scores.size(3) : 1, by_head ? scores.size(1) : 1, bias.size(2),
                             length};
        score = score + operand(bias.reshape(split).permute({3, 2, 0, 1, 4}));
    }
    if (attention.causal || attention.window > 0) {
        const Expression distance = in0 + static_cast<float>(length - tokens) - in1;
        Expression is_seen = attention.causal ? less_equal(0, distance) : 1;
        if (attention.window > 0) is_seen = is_seen * less(distance, static_cast<float>(attention.window));
        const Array positions = iota(graph, tokens).reshape({tokens, 1, 1, 1, 1});
        score = where(operand(map(is_seen, {positions, iota(graph, length)})), score, -INFINITY);
    }
    return map(score, operands);
}

}  // namespace

Array softmax(const Array& x, int axis) {
    const Array weights = map(exp(in0 - in1), {x, x.max({axis}).map(shift_for(in0))});
    return map(in0 * in1, {weights, weights.sum({axis}).map(share_of(in0))});
}

Array log_softmax(const Array& x, int axis) {
    const Array shift = x.max({axis}).map(shift_for(in0));
    return map(in0 - in1 - in2, {x, shift, log_of_total(x, axis, shift)});
}

Array cross_entropy(const Array& logits, const Array& probabilities) {
    // A class that cannot be may have a logit of -infinity.
    const Expression term = 0 - in0 * where(equal(in0, 0) * equal(in1, -INFINITY), 0, in1);
    return map(term, {probabilities, log_softmax(logits, -1)}).sum({-1}).reshape(without_last(logits));
}

Array cross_entropy_of_classes(const Array& logits, const Array& classes) {
    const Array rows = logits.rows(), shift = rows.max({1}).map(shift_for(in0));
    const Array chosen = rows.take(1, classes.reshape({rows.size(0), 1}));
    return map(in0 - in1 + in2, {shift, chosen, log_of_total(rows, 1, shift)}).reshape(without_last(logits));
}

Array expand(const op::DenseAttention& attention, std::span<const Array> inputs) {
    using enum op::DenseAttention::Input;
    const Array &q = inputs[queries], &k = inputs[keys], &v = inputs[values];
    const int64_t batches = q.size(0), tokens = q.size(1), length = k.size(1), heads = k.size(2);
    const int64_t group = q.size(2) / heads, rows = tokens * group, products = batches * heads;

    const Array by_key_head = q.reshape({batches, tokens, heads, group, q.size(3)}).permute({1, 3, 0, 2, 4});
    const Array dots = linear_by_head(by_key_head.reshape({rows, products, q.size(3)}),
                                      k.swap_axes(1, 2).reshape({products, length, k.size(3)}));
    const Array scores = masked_scores(attention, dots.reshape({tokens, group, batches, heads, length}), inputs[bias]);

    const Array sink =
        inputs[sinks] ? inputs[sinks].reshape({heads, group}).swap_axes(0, 1).reshape({group, 1, heads, 1}) : Array();
    const Array greatest = scores.max({-1});
    const Array shift = sink ? map(shift_for(max(in0, in1)), {greatest, sink}) : greatest.map(shift_for(in0));
    const Array weights = map(exp(in0 - in1), {scores, shift}), total = weights.sum({-1});
    const Array share = sink ? map(share_of(in0 + exp(in1 - in2)), {total, sink, shift}) : total.map(share_of(in0));

    const Array sums = linear_by_head(weights.reshape({rows, products, length}),
                                      v.permute({0, 2, 3, 1}).reshape({products, v.size(3), length}));
    return map(in0 * in1, {sums.reshape({tokens, group, batches, heads, v.size(3)}), share}).permute({2, 0, 3, 1, 4});
}

}  // namespace skiff::arrays
