// Reductions, running sums and orders.
#include <algorithm>
#include <cmath>

#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

Array without_axes(Call& call, const Array& reduced, const std::vector<int>& axes) {
    if (call.flag("keep_axes")) return reduced;
    Sizes sizes;
    for (int axis = 0; axis < reduced.rank(); axis++)
        if (std::ranges::count(axes, axis) == 0) sizes.push_back(reduced.size(axis));
    return reduced.reshape(sizes);
}

Array total_of(const Array& x, const std::vector<int>& axes) { return x.sum(axes); }
Array greatest_of(const Array& x, const std::vector<int>& axes) { return x.max(axes); }
Array least_of(const Array& x, const std::vector<int>& axes) { return x.map(-1 * in0).max(axes).map(-1 * in0); }
Array mean_of(const Array& x, const std::vector<int>& axes) {
    const Array total = x.sum(axes);
    const int64_t terms = x.elements() / total.elements();
    return total.map(in0 / static_cast<float>(terms));
}

template <Array (*REDUCE)(const Array&, const std::vector<int>&)>
Results reduction(Call& call) {
    const Array x = call.input(0);
    const std::vector<int> axes = call.axes(x);
    return one(without_axes(call, REDUCE(x, axes), axes));
}

Results argmax(Call& call) {
    const Array x = call.input(0);
    const int axis = call.axis(x);
    const Array rows = x.around(axis);
    const auto count = static_cast<float>(rows.size(1));
    const Array places = arrays::iota(call.graph(), rows.size(1)).reshape({rows.size(1), 1});
    const Array from_end = map(where(equal(in0, in1), count - in2, 0), {rows, rows.max({1}), places}).max({1});
    const Array first = from_end.map(where(in0, count - in0, 0)).reshape(x.sizes_with(axis, 1));
    return one(without_axes(call, to_integers(first), {axis}));
}

// Each round doubles the number of terms that an element has.
Results cumsum(Call& call) {
    Array x = call.input(0);
    const int axis = call.axis(x);
    for (int64_t reach = 1; reach < x.size(axis); reach *= 2)
        x = map(in0 + in1, {x, x.slice(axis, 0, x.size(axis) - reach).pad(axis, reach, 0)});
    return one(x);
}

Array order_of(const Array& x, int axis, bool descending) {
    const Array lines = x.swap_axes(axis, -1);
    return arrays::apply(x.graph(), op::Sort{descending}, {lines.rows()}, lines.sizes()).swap_axes(axis, -1);
}

Results argsort(Call& call) {
    const Array x = call.input(0);
    return one(to_integers(order_of(x, call.axis(x), call.flag("descending"))));
}

Results sort(Call& call) {
    const Array x = call.input(0);
    const int axis = call.axis(x);
    return one(x.take(axis, order_of(x, axis, call.flag("descending"))));
}

Results top_k(Call& call) {
    const Array x = call.input(0), rows = x.rows();
    const int64_t k = call.integer("k", {}, 1);
    if (k > x.size(-1)) return fail("k is {}, more than a row has", k);
    const Array chosen = arrays::apply(call.graph(), op::TopK{k}, {rows}, {rows.size(0), k}).floats();
    const Array numbers = rows.take(1, chosen).map(where(equal(in0, in0), in0, -INFINITY));
    const Array places = chosen.take(1, order_of(numbers, 1, true));
    return std::vector{rows.take(1, places).reshape(x.sizes_with(-1, k)),
                       to_integers(places).reshape(x.sizes_with(-1, k))};
}

constexpr Definition reducing_definitions[] = {
    {"sum", 1, 1, 0, reduction<total_of>},
    {"mean", 1, 1, 0, reduction<mean_of>},
    {"max", 1, 1, 0, reduction<greatest_of>, true},
    {"min", 1, 1, 0, reduction<least_of>, true},
    {"argmax", 1, 1, 1, argmax},
    {"cumsum", 1, 1, 1, cumsum},
    {"argsort", 1, 1, 1, argsort},
    {"sort", 1, 1, 1, sort, true},
    {"top_k", 1, 1, 1, top_k, true},
};

}  // namespace

std::span<const Definition> reducing_ops() { return reducing_definitions; }

}  // namespace skiff::tensor
