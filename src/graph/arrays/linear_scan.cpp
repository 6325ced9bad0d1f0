#include "graph/arrays/linear_scan.h"

namespace skiff::arrays {
namespace {

// Each token and head has vectors like keys, [B, T, H, K], and like values, [B, T, H, V]. Its matrices are kept
// transposed, as [B, T, H, K, V].

Array along_keys(const Array& x) { return x.reshape({x.size(0), x.size(1), x.size(2), x.size(3), 1}); }
Array along_values(const Array& x) { return x.reshape({x.size(0), x.size(1), x.size(2), 1, x.size(3)}); }

Array summed_product(const Array& matrix, const Array& factor, int axis) {
    const Array sums = map(in0 * in1, {matrix, factor}).sum({axis});
    return sums.reshape({sums.size(0), sums.size(1), sums.size(2), sums.size(3) * sums.size(4)});
}

Array times_key(const Array& matrix, const Array& key) { return summed_product(matrix, along_keys(key), 3); }
Array times_value(const Array& matrix, const Array& value) { return summed_product(matrix, along_values(value), 4); }
Array outer_product(const Array& key, const Array& value) {
    return map(in0 * in1, {along_keys(key), along_values(value)});
}
Array dot_product(const Array& a, const Array& b) { return map(in0 * in1, {a, b}).sum({3}); }

// Each token takes M to M A + v k^T, where A is diag(decays) + erase write^T.
struct Recurrence {
    Array keys, values, decays, state, erase, write;

    // A bonus of zero makes the op read M as it was before the token.
    Array old_times(const Array& queries) const {
        const Array bonus = full(keys.graph(), {keys.size(2), keys.size(3)}, 0);
        return apply(keys.graph(), op::LinearScan{}, {queries, keys, values, decays, state, erase, write, bonus},
                     values.sizes());
    }

    // Once M erase is known, the columns of M are independent: each is a head of its own, with keys of one element.
    Array old_states() const {
        const int64_t batches = keys.size(0), tokens = keys.size(1), rows = values.size(3);
        const int64_t columns = keys.size(2) * keys.size(3);
        Array added = outer_product(keys, values);
        if (erase) added = map(in0 + in1, {added, outer_product(write, old_times(erase))});
        const Array ones = full(keys.graph(), {batches, tokens, columns, 1}, 1);
        const Recurrence apart = {ones, added.reshape({batches, tokens, columns, rows}), decays.reshape(ones.sizes()),
                                  state ? state.swap_axes(2, 3).reshape({batches, columns, rows, 1}) : Array()};
        return apart.old_times(ones).reshape(added.sizes());
    }

    Array last_state() const {
        const std::vector<Value> outputs = keys.graph().apply_all(
            op::LinearScan{},
            {keys.value(), keys.value(), values.value(), decays.value(), state.value(), erase.value(), write.value()});
        return outputs.empty() ? Array() : Array(keys.graph(), outputs[op::LinearScan::last_state]);
    }
};

// (diag(decays) + left? right?^T) x
Array after_transition(const Array& decays, const Array& left, const Array& right, const Array& x) {
    return left ? map(in0 * in1 + in2 * in3, {decays, x, left, dot_product(right, x)}) : map(in0 * in1, {decays, x});
}

}  // namespace

std::vector<Array> linear_scan_adjoints(Inputs inputs, const Array& flow, const Array& state_flow) {
    using Scan = op::LinearScan;
    const auto in = [&](int slot) { return Array(flow.graph(), inputs[slot]); };
    const Array q = in(Scan::queries), k = in(Scan::keys), v = in(Scan::values), decays = in(Scan::decays);
    const Array erase = in(Scan::erase), write = in(Scan::write), bonus = in(Scan::bonus);
    const Recurrence forward = {k, v, decays, in(Scan::state), erase, write};

    // A token's result reads the old M with this. So the derivative by M has the same recurrence, from the last token
    // to the first and with A transposed.
    const Array reader = bonus ? q : after_transition(decays, erase, write, q);
    const auto reversed = [](const Array& x) { return x ? x.flip(1) : Array(); };
    const Recurrence backward = {reversed(reader), reversed(flow),  reversed(decays),
                                 state_flow,       reversed(write), reversed(erase)};
    const Array old = forward.old_states(), by_later_tokens = reversed(backward.old_states());
    const Array by_new = bonus ? by_later_tokens : map(in0 + in1, {by_later_tokens, outer_product(q, flow)});

    std::vector<Array> by(Scan::input_count);
    by[Scan::keys] = times_value(by_new, v);
    by[Scan::values] = times_key(by_new, k);
    by[Scan::decays] = summed_product(by_new, old, 4);
    by[Scan::state] = backward.last_state();
    if (erase) {
        by[Scan::erase] = times_value(old, times_key(by_new, write));
        by[Scan::write] = times_value(by_new, times_key(old, erase));
    }
    const Array by_reader = times_value(old, flow), by_weight = dot_product(flow, v);  // that of the token's own value
    if (!bonus) {
        by[Scan::queries] = map(in0 + in1 * in2, {after_transition(decays, write, erase, by_reader), k, by_weight});
        return by;
    }
    by[Scan::queries] = map(in0 + in1 * in2 * in3, {by_reader, bonus, k, by_weight});
    by[Scan::keys] = map(in0 + in1 * in2 * in3, {by[Scan::keys], bonus, q, by_weight});
    by[Scan::values] = map(in0 + in1 * in2, {by[Scan::values], flow, dot_product(map(in0 * in1, {bonus, k}), q)});
    by[Scan::bonus] = map(in0 * in1 * in2, {q, k, by_weight}).sum_to(bonus.sizes());
    return by;
}

}  // namespace skiff::arrays
