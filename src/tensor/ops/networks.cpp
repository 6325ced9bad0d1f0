// Norms, attention, recurrences, positions, the loss and the optimizers' steps.
#include <cmath>

#include "graph/arrays/softmax.h"
#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

template <bool CENTERED>
Results row_norm(Call& call) {
    const Array x = call.input(0);
    const op::Norm norm = {call.number("epsilon", 1e-5f), CENTERED};
    return one(arrays::apply(call.graph(), norm, {x.rows(), call.input(1), call.input(2)}, x.sizes()));
}

Results group_norm(Call& call) {
    const Array x = call.input(0);
    const int64_t channels = x.size(1), groups = call.integer("groups", {}, 1);
    if (channels % groups != 0) return fail("{} channels do not form {} groups", channels, groups);
    const Array rows = x.reshape({x.size(0) * groups, x.elements() / x.size(0) / groups});
    Array y = arrays::apply(call.graph(), op::Norm{call.number("epsilon", 1e-5f), true}, {rows}, x.sizes()).around(1);
    for (const int slot : {1, 2}) {
        const Array factors = call.input(slot);
        if (factors && factors.sizes() != Sizes{channels}) return fail("input {} is not [{}]", slot, channels);
        if (factors) y = map(slot == 1 ? in0 * in1 : in0 + in1, {y, factors.reshape({channels, 1})});
    }
    return one(y.reshape(x.sizes()));
}

Results l2_norm(Call& call) {
    const Array x = call.input(0);
    const float least = call.number("epsilon", 1e-12f);
    return one(map(in0 / sqrt(max(in1, least * least)), {x, x.map(in0 * in0).sum({-1})}));
}

template <Array (*FORM)(const Array&, int)>
Results along_axis(Call& call) {
    const Array x = call.input(0);
    return one(FORM(x, call.axis(x)));
}

// With leading axes of size 1.
Array four_axes(const Array& x) {
    if (!x || x.rank() >= 4) return x;
    Sizes sizes = x.sizes();
    sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
    return x.reshape(sizes);
}

Results attention(Call& call) {
    const Array q = call.input(0), k = call.input(1), v = call.input(2);
    if (k.rank() != q.rank() || v.rank() != q.rank()) return fail("queries, keys and values differ in their axes");
    const op::DenseAttention attention = {call.number("scale", 1 / std::sqrt(static_cast<float>(q.size(-1)))),
                                          call.flag("causal"), call.integer("window", 0, 0),
                                          call.number("soft_cap", 0)};
    return one(arrays::apply(call.graph(), attention,
                             {four_axes(q), four_axes(k), four_axes(v), four_axes(call.input(3)), call.input(4)},
                             q.sizes_with(-1, v.size(-1))));
}

Results linear_attention(Call& call) {
    const Array q = call.input(0), v = call.input(2);
    const Array decays = call.input(3).broadcast(q.sizes());
    std::vector<Value> inputs;
    for (const Array& input : {q, call.input(1), v, decays, call.input(4), call.input(5), call.input(6)})
        inputs.push_back(four_axes(input).value());
    inputs.push_back(call.input(7).value());
    const std::vector<Value> outputs = call.graph().apply_all(op::LinearScan{}, inputs);
    SKIFF_TRY(call.graph().status());
    const Array state(call.graph(), outputs[op::LinearScan::last_state]);
    return std::vector{Array(call.graph(), outputs[op::LinearScan::result], v.sizes()),
                       state.reshape({state.sizes().end() - q.rank(), state.sizes().end()})};
}

Results rope(Call& call) {
    const Array x = call.input(0), frequencies = call.input(2), given = call.input(1);
    if (frequencies.rank() != 1 && frequencies.rank() != 2) return fail("the frequencies are not [P] or [P, A]");
    call.forbid(given.map(1 - equal(floor(in0), in0)), "a position is not a whole number");
    Sizes places(x.sizes().begin(), x.sizes().end() - 2);
    const int64_t tokens = arrays::count_of(places), axes = frequencies.rank() == 2 ? frequencies.size(1) : 1;
    if (frequencies.rank() == 2) places.push_back(axes);
    const op::Rope rope = {call.flag("split_halves"), call.integer("offset", 0, 0), call.number("magnitude", 1)};
    return one(arrays::apply(
        call.graph(), rope,
        {x.reshape({tokens, x.size(-2), x.size(-1)}), to_integers(given.broadcast(places)).reshape({tokens, axes}),
         frequencies.reshape({frequencies.size(0), axes})},
        x.sizes()));
}

// table[2 n - 1, C] -> [n, n, C]
Results relative_positions(Call& call) {
    const Array table = call.input(0);
    if (table.rank() != 2 || table.size(0) % 2 == 0) return fail("it needs a matrix with an odd number of rows");
    const int64_t size = table.size(0) / 2 + 1;
    const Array keys = arrays::iota(call.graph(), size);
    const Array rows = map(in0 - in1 + static_cast<float>(size - 1), {keys.reshape({size, 1}), keys});
    return one(table.take(0, rows.reshape({rows.elements()})).reshape({size, size, table.size(1)}));
}

Results timestep_embedding(Call& call) {
    const Array times = call.input(0);
    const int64_t size = call.integer("size", {}, 2), half = size / 2;
    const float decay = -std::log(call.number("max_period", 10000)) / static_cast<float>(half);
    Sizes column = times.sizes();
    column.push_back(1);
    const Array angles = map(in0 * exp(in1 * decay), {times.reshape(column), arrays::iota(call.graph(), half)});
    return one(arrays::concat({angles.map(cos(in0)), angles.map(sin(in0))}, -1).pad(-1, 0, size % 2));
}

Results cross_entropy(Call& call) {
    const Array logits = call.input(0);
    const Sizes labels = call.stored(1).sizes();
    if (labels == logits.sizes()) return one(arrays::cross_entropy(logits, call.input(1)));
    if (labels != Sizes(logits.sizes().begin(), logits.sizes().end() - 1))
        return fail("the labels are neither a class nor probabilities for each row");
    return one(cross_entropy_of_classes(logits, call.indices(1, logits.size(-1))));
}

Status check_like_parameter(const Call& call, std::initializer_list<size_t> slots) {
    for (const size_t slot : slots)
        if (call.stored(slot) && call.stored(slot).sizes() != call.stored(0).sizes())
            return fail("input {} has another shape than the parameter", slot);
    return {};
}

// The rate and the step are tensors, so that one plan serves every step.
Results adamw_step(Call& call) {
    SKIFF_TRY(check_like_parameter(call, {1, 2, 3}));
    const float beta1 = call.number("beta1", 0.9f), beta2 = call.number("beta2", 0.999f);
    if (!(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1)) return fail("the betas must be at least 0 and below 1");
    const Array gradient = call.input(1), rate = call.input(4).reshape({}), step = call.input(5).reshape({});
    const Array mean = map(beta1 * in0 + (1 - beta1) * in1, {call.input(2), gradient});
    const Array square = map(beta2 * in0 + (1 - beta2) * in1 * in1, {call.input(3), gradient});
    const auto share_after = [&](float beta) { return step.map(0 - exp_minus_one(in0 * std::log(beta))); };
    const Array direction = map(in0 / in1 / (sqrt(in2 / in3) + call.number("epsilon", 1e-8f)),
                                {mean, share_after(beta1), square, share_after(beta2)});
    return std::vector{map(in0 - in2 * (in1 + call.number("weight_decay", 0) * in0), {call.input(0), direction, rate}),
                       mean, square};
}

Results sgd_step(Call& call) {
    SKIFF_TRY(check_like_parameter(call, {1, 3}));
    const Array parameter = call.input(0), old = call.input(3);
    const float momentum = call.number("momentum", 0);
    const Array velocity = old ? map(momentum * in0 + in1, {old, call.input(1)}) : call.input(1);
    const Expression next = in0 - in2 * (in1 + call.number("weight_decay", 0) * in0);
    return std::vector{map(next, {parameter, velocity, call.input(2).reshape({})}), velocity};
}

constexpr Definition network_definitions[] = {
    {"layer_norm", 1, 3, 1, row_norm<true>},
    {"rms_norm", 1, 2, 1, row_norm<false>},
    {"group_norm", 1, 3, 2, group_norm},
    {"l2_norm", 1, 1, 1, l2_norm},
    {"softmax", 1, 1, 1, along_axis<arrays::softmax>},
    {"log_softmax", 1, 1, 1, along_axis<arrays::log_softmax>},
    {"attention", 3, 5, 3, attention},
    {"linear_attention", 4, 8, 3, linear_attention},
    {"rope", 3, 3, 3, rope},
    {"relative_positions", 1, 1, 2, relative_positions},
    {"timestep_embedding", 1, 1, 0, timestep_embedding},
    {"cross_entropy", 2, 2, 1, cross_entropy},
    {"adamw_step", 6, 6, 0, adamw_step},
    {"sgd_step", 3, 4, 0, sgd_step},
};

}  // namespace

std::span<const Definition> network_ops() { return network_definitions; }

}  // namespace skiff::tensor
