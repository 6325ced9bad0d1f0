#include "check/array_formulas.h"

#include <numeric>

#include "check/formulas.h"

namespace skiff::checks {
namespace {

// Where element `at` of a tensor [A, M, B] points to in one of [A, size, B].
int64_t indexed_place(const Tensor& entries, const Tensor& indices, int64_t size, int64_t at) {
    const int64_t inner = at % entries.width(), entry = at / entries.width() % entries.shape[1];
    const int64_t outer = at / entries.width() / entries.shape[1];
    const double index =
        indices
            .values[(outer % indices.shape[0] * entries.shape[1] + entry) * indices.width() + inner % indices.width()];
    return (outer * size + static_cast<int64_t>(std::fmin(std::fmax(index, 0), size - 1))) * entries.width() + inner;
}

// Of one query, with the sink's score last.
Values attention_scores(const op::DenseAttention& op, const NodeTensors& node, int64_t batch, int64_t token,
                        int64_t head) {
    const Tensor &q = node.in(op.queries), &k = node.in(op.keys);
    const int64_t tokens = q.shape[1], heads = q.shape[2], length = k.shape[1], width = q.width();
    const double* query = &q.values[((batch * tokens + token) * heads + head) * width];
    Values scores;
    for (int64_t key = 0; key < length; key++) {
        const int64_t row = (batch * length + key) * k.shape[2] + head / (heads / k.shape[2]);
        double score = op.scale * std::inner_product(query, query + width, &k.values[row * width], 0.0);
        if (op.soft_cap != 0) score = op.soft_cap * std::tanh(score / op.soft_cap);
        if (node.has(op.bias)) {
            const std::vector<int64_t>& sizes = node.in(op.bias).shape;
            const int64_t line = (batch % sizes[0] * sizes[1] + head % sizes[1]) * sizes[2] + token % sizes[2];
            score += node.in(op.bias).values[line * length + key];
        }
        const int64_t position = length - tokens + token;
        const bool is_hidden = (op.causal && key > position) || (op.window > 0 && key <= position - op.window);
        scores.push_back(is_hidden ? -INFINITY : score);
    }
    scores.push_back(node.element_or(op.sinks, head, -INFINITY));
    return scores;
}

}  // namespace

Status evaluate_op(const op::Iota& /*op*/, const NodeTensors& node) {
    std::iota(node.out().values.begin(), node.out().values.end(), 0);
    return {};
}

Status evaluate_op(const op::Convert& op, const NodeTensors& node) {
    std::ranges::transform(node.in(op.x).values, node.out().values.begin(), [](double x) {
        return std::isnan(x) ? 0 : std::clamp<double>(std::trunc(x), INT32_MIN, INT32_MAX);
    });
    return {};
}

Status evaluate_op(const op::Clone& op, const NodeTensors& node) {
    Values& y = node.out().values;
    if (!node.has(op.x)) return {};
    const Tensor& x = node.in(op.x);
    y = node.matrix_rows(op.x, 0, node.inputs()[op.x].type.elements({}) / x.width());
    y.resize(TensorType{op.format, op.shape}.elements({}));
    return {};
}

Status evaluate_op(const op::Maximum& op, const NodeTensors& node) {
    const Tensor& x = node.in(op.x);
    Values& y = node.out().values;
    std::ranges::fill(y, -INFINITY);
    for (size_t at = 0; at < x.values.size(); at++) y[at / x.width()] = std::fmax(y[at / x.width()], x.values[at]);
    return {};
}

Status evaluate_op(const op::Fold& op, const NodeTensors& node) {
    for (int64_t at = 0; at < std::ssize(node.in(op.x).values); at++) {
        int64_t above = at, place = op.copy.offset;
        for (auto axis = op.copy.axes.rbegin(); axis != op.copy.axes.rend(); above /= axis->size, ++axis)
            place += above % axis->size * axis->stride;
        node.out().values[above * op.elements + place] += node.in(op.x).values[at];
    }
    return {};
}

Status evaluate_op(const op::Take& op, const NodeTensors& node) {
    Tensor& y = node.out();
    for (int64_t at = 0; at < std::ssize(y.values); at++)
        y.values[at] = node.in(op.x).values[indexed_place(y, node.in(op.indices), node.in(op.x).shape[1], at)];
    return {};
}

Status evaluate_op(const op::ScatterAdd& op, const NodeTensors& node) {
    const Tensor& x = node.in(op.x);
    for (int64_t at = 0; at < std::ssize(x.values); at++)
        node.out().values[indexed_place(x, node.in(op.indices), op.size, at)] += x.values[at];
    return {};
}

Status evaluate_op(const op::Sort& op, const NodeTensors& node) {
    const Tensor& x = node.in(op.x);
    const double direction = op.descending ? -1 : 1;
    for (int64_t first = 0; first < std::ssize(x.values); first += x.width()) {
        std::vector<std::tuple<double, double, int64_t>> keys;
        for (int64_t place = 0; place < x.width(); place++) {
            const double value = x.values[first + place];
            keys.emplace_back(direction * std::isnan(value), std::isnan(value) ? 0 : direction * value, place);
        }
        std::ranges::sort(keys);
        for (int64_t rank = 0; rank < x.width(); rank++) node.out().values[first + rank] = std::get<2>(keys[rank]);
    }
    return {};
}

Status evaluate_op(const op::Convolution& op, const NodeTensors& node) {
    const Tensor &x = node.in(op.x), &weight = node.in(op.weight);
    const int64_t filters = weight.shape[0], places = node.out().width() / filters, terms = op.terms();
    const Values factors = node.matrix_rows(op.weight, 0, filters * terms / weight.width());
    for (int64_t at = 0; at < std::ssize(node.out().values); at++) {
        const int64_t batch = at / places / filters, filter = at / places % filters;
        for (int64_t term = 0; term < terms; term++) {
            int64_t place = at % places, tap = term, position = 0, pitch = 1;
            bool is_inside = true;
            for (auto axis = op.axes.rbegin(); axis != op.axes.rend(); ++axis) {
                const int64_t along =
                    place % axis->places() * axis->stride + tap % axis->taps * axis->dilation - axis->padding;
                is_inside &= along >= 0 && along < axis->size;
                position += along * pitch;
                pitch *= axis->size;
                place /= axis->places();
                tap /= axis->taps;
            }
            const int64_t channel = filter / (filters / op.groups) * (op.channels / op.groups) + tap;
            if (is_inside)
                node.out().values[at] +=
                    x.values[batch * x.width() + channel * pitch + position] * factors[filter * terms + term];
        }
    }
    return {};
}

Status evaluate_op(const op::DenseAttention& op, const NodeTensors& node) {
    const Tensor& v = node.in(op.values);
    Tensor& y = node.out();
    const int64_t tokens = y.shape[1], heads = y.shape[2], length = v.shape[1], width = v.width();
    for (int64_t row = 0; row < y.shape[0] * tokens * heads; row++) {
        const int64_t batch = row / heads / tokens, head = row % heads;
        Values weights = attention_scores(op, node, batch, row / heads % tokens, head);
        if (std::ranges::max(weights) == -INFINITY) continue;
        softmax(weights);
        for (int64_t key = 0; key < length; key++) {
            const double* value =
                &v.values[((batch * length + key) * v.shape[2] + head / (heads / v.shape[2])) * width];
            for (int64_t i = 0; i < width; i++) y.values[row * width + i] += weights[key] * value[i];
        }
    }
    return {};
}

Status evaluate_op(const op::LinearScan& op, const NodeTensors& node) {
    Tensor &y = node.out(op.result), &state = node.out(op.last_state);
    const int64_t tokens = y.shape[1], heads = y.shape[2], rows = y.width(), width = state.width();
    if (node.has(op.state)) state.values = node.in(op.state).values;
    for (int64_t at = 0; at < std::ssize(y.values); at++) {
        const int64_t head = at / rows % heads, batch = at / rows / heads / tokens, first = at / rows * width;
        double* m = &state.values[((batch * heads + head) * rows + at % rows) * width];
        const Values old(m, m + width);
        double erased = 0;
        for (int64_t i = 0; i < width; i++) erased += old[i] * node.element_or(op.erase, first + i, 0);
        for (int64_t i = 0; i < width; i++) {
            const double added = node.in(op.values).values[at] * node.in(op.keys).values[first + i];
            m[i] = old[i] * node.in(op.decays).values[first + i] + erased * node.element_or(op.write, first + i, 0) +
                   added;
            y.values[at] += node.in(op.queries).values[first + i] *
                            (node.has(op.bonus) ? old[i] + added * node.in(op.bonus).values[head * width + i] : m[i]);
        }
    }
    return {};
}

}  // namespace skiff::checks
