#include "check/recurrent_formulas.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "check/formulas.h"
#include "graph/scan_sizes.h"

namespace skiff::checks {
namespace {

using op::CausalConv;
using op::StateScan;

// Takes each sequence's state from its slot, through advance(token, state), to the slots that its tokens name.
template <class Kind>
Status run_sequences(const NodeTensors& node, const std::function<void(int64_t, Values&)>& advance) {
    const Tensor &slots = node.in(Kind::state), &sequences = node.in(Kind::sequences);
    const int64_t size = std::ssize(slots.values) / slots.shape[0];
    Values& updated = node.out(Kind::new_state).values = slots.values;
    for (int64_t s = 0; s < sequences.shape[0]; s++) {
        const int64_t first = sequences.index(s * sequences.width()),
                      count = sequences.index(s * sequences.width() + 1);
        const int64_t read = node.in(Kind::reads).index(s);
        if (read >= slots.shape[0]) return fail("there is no slot {}", read);
        Values state(size);
        if (read >= 0) std::copy_n(slots.values.begin() + read * size, size, state.begin());
        for (int64_t t = first; t < first + count; t++) {
            advance(t, state);
            const int64_t write = node.in(Kind::writes).index(t);
            if (write >= slots.shape[0]) return fail("there is no slot {}", write);
            if (write >= 0) std::ranges::copy(state, updated.begin() + write * size);
        }
    }
    return {};
}

Values head_vector(const StateScan& op, const Tensor& vectors, int64_t index) {
    const auto first = vectors.values.begin() + index * vectors.width();
    Values vector(first, first + vectors.width());
    if (!op.norm_epsilon) return vector;
    const double length = std::sqrt(std::inner_product(vector.begin(), vector.end(), first, 0.0) + *op.norm_epsilon);
    for (double& element : vector) element /= length;
    return vector;
}

void advance_head(const StateScan& op, const NodeTensors& node, const ScanSizes& sizes, int64_t t, int64_t h,
                  double* matrix) {
    const Values q = head_vector(op, node.in(StateScan::queries), t * sizes.groups + sizes.group_of(h));
    const Values k = head_vector(op, node.in(StateScan::keys), t * sizes.groups + sizes.group_of(h));
    const double* gates = &node.in(StateScan::gates).values[(t * sizes.heads + h) * sizes.gates];
    const bool raw = node.has(StateScan::step_bias);
    Values steps(gates, gates + sizes.steps), decays(sizes.key_size);
    if (raw)
        for (double& step : steps) step = softplus(step + node.in(StateScan::step_bias).values[h]);
    for (int64_t c = 0; c < sizes.key_size; c++)
        decays[c] =
            std::exp(steps[c % sizes.steps] * node.in(StateScan::rates).values[h * sizes.rates + c % sizes.rates]);
    const double strength = !op.delta_rule ? steps[0] : raw ? sigmoid(gates[sizes.steps]) : gates[sizes.steps];

    for (int64_t r = 0; r < sizes.value_size; r++) {
        double* row = matrix + r * sizes.key_size;
        const int64_t at = (t * sizes.heads + h) * sizes.value_size + r;
        const double v = node.in(StateScan::values).values[at];
        for (int64_t c = 0; c < sizes.key_size; c++) row[c] *= decays[c];
        const double known = op.delta_rule ? std::inner_product(k.begin(), k.end(), row, 0.0) : 0;
        for (int64_t c = 0; c < sizes.key_size; c++) row[c] += strength * (v - known) * k[c];
        node.out(StateScan::result).values[at] =
            op.scale * std::inner_product(q.begin(), q.end(), row, 0.0) + node.element_or(StateScan::skip, h, 0) * v;
    }
}

}  // namespace

Status evaluate_op(const CausalConv& op, const NodeTensors& node) {
    const Tensor &x = node.in(CausalConv::x), &weight = node.in(CausalConv::weight);
    const int64_t channels = x.width(), taps = weight.width();
    for (int part = 0; part < std::ssize(op.parts); part++)
        node.out(CausalConv::first_part + part).values.resize(x.shape[0] * op.parts[part]);
    return run_sequences<CausalConv>(node, [&](int64_t t, Values& window) {
        window.insert(window.end(), x.values.begin() + t * channels, x.values.begin() + (t + 1) * channels);
        for (int part = 0, c = 0; part < std::ssize(op.parts); part++) {
            for (int64_t column = 0; column < op.parts[part]; column++, c++) {
                double sum = node.element_or(CausalConv::bias, c, 0);
                for (int64_t j = 0; j < taps; j++) sum += weight.values[c * taps + j] * window[j * channels + c];
                node.out(CausalConv::first_part + part).values[t * op.parts[part] + column] =
                    op.silu ? sum * sigmoid(sum) : sum;
            }
        }
        window.erase(window.begin(), window.begin() + channels);
    });
}

Status evaluate_op(const StateScan& op, const NodeTensors& node) {
    const ScanSizes sizes(op, node.inputs());
    node.out(StateScan::result).values.resize(node.in(StateScan::values).values.size());
    return run_sequences<StateScan>(node, [&](int64_t t, Values& state) {
        for (int64_t h = 0; h < sizes.heads; h++)
            advance_head(op, node, sizes, t, h, &state[h * sizes.head_elements()]);
    });
}

}  // namespace skiff::checks
