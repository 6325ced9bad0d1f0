// The ops that make tensors, or rearrange them by their attributes alone.
#include <algorithm>

#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

Results arange(Call& call) {
    const Array counted = arrays::iota(call.graph(), call.integer("count", {}, 1));
    return one(counted.map(call.number("start", 0) + in0 * call.number("step", 1)));
}

Results full(Call& call) {
    return one(arrays::full(call.graph(), call.integers("shape", {}, 1), call.number("value", 0)));
}

Results reshape(Call& call) {
    const Array x = call.stored(0);
    Sizes sizes = call.integers("shape", {}, -1);
    const std::string asked = arrays::to_string(sizes);
    if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
        *open = 1;
        *open = x.elements() / std::max<int64_t>(arrays::count_of(sizes), 1);
    }
    if (std::ranges::count(sizes, -1) > 0 || arrays::count_of(sizes) != x.elements())
        return fail("it cannot be seen as {}", asked);
    return one(x.reshape(sizes));
}

Results permute(Call& call) {
    const Array x = call.input(0);
    const std::vector<int> order = call.axes(x);
    if (std::ssize(order) != x.rank()) return fail("axes must name each of them once");
    return one(x.permute(order));
}

Results slice(Call& call) {
    const Array x = call.input(0);
    const int axis = call.axis(x, 0);
    const int64_t size = x.size(axis), start = call.integer("start", 0), stop = call.integer("stop", size);
    const int64_t first = start < 0 ? start + size : start, end = stop < 0 ? stop + size : stop;
    const int64_t step = call.integer("step", 1, 1);
    if (first < 0 || first >= end || end > size)
        return fail("axis {} has no elements from {} to {}", axis, start, stop);
    return one(x.slice(axis, first, (end - first - 1) / step + 1, step));
}

Results strided(Call& call) {
    op::Copy walk = {{}, call.integer("offset", 0, 0)};
    const Sizes sizes = call.integers("shape", {}, 1), strides = call.for_each_axis("strides", sizes.size(), {}, 0);
    for (size_t axis = 0; axis < sizes.size(); axis++) walk.axes.push_back({sizes[axis], strides[axis]});
    return one(call.input(0).strided(walk));
}

Results concat(Call& call) {
    const int axis = call.axis(call.stored(0), 0);
    std::vector<Array> parts;
    bool are_integers = true;
    for (size_t i = 0; i < call.input_count(); i++) {
        const Array part = call.stored(i);
        if (part.rank() != call.stored(0).rank() || part.sizes_with(axis, 1) != call.stored(0).sizes_with(axis, 1))
            return fail("they differ on another axis than {}", axis);
        are_integers &= part.format() == Format::i32;
        parts.push_back(call.input(i));
    }
    const Array whole = arrays::concat(parts, axis);
    return one(are_integers ? to_integers(whole) : whole);
}

Results tile(Call& call) {
    const Array x = call.input(0);
    const Sizes counts = call.for_each_axis("counts", x.rank(), {}, 1);
    op::Copy walk;
    Sizes sizes;
    for (const op::Copy::Axis& axis : x.axes()) {
        walk.axes.insert(walk.axes.end(), {{counts[sizes.size()], 0}, axis});
        sizes.push_back(arrays::count_of(Sizes{counts[sizes.size()], axis.size}));
    }
    return one(x.strided(walk).reshape(sizes));
}

Results pad(Call& call) {
    enum Mode { zeros, reflect, circular, edge };
    Array x = call.input(0);
    const auto mode = static_cast<Mode>(call.choice("mode", {"zeros", "reflect", "circular", "edge"}));
    Sizes before = call.integers("before", {}, 0), after = call.for_each_axis("after", before.size(), {}, 0);
    if (std::ssize(before) > x.rank()) return fail("before has more values than there are axes");
    for (Sizes* margins : {&before, &after}) margins->insert(margins->begin(), x.rank() - margins->size(), 0);
    if (mode == zeros) return one(x.pad(before, after));
    for (int axis = 0; axis < x.rank(); axis++) {
        const int64_t size = x.size(axis);
        if (before[axis] + after[axis] == 0) continue;
        if (mode == reflect && std::max(before[axis], after[axis]) >= size)
            return fail("axis {} is too short to be reflected so far", axis);
        const auto last = static_cast<float>(size - 1);
        Expression place = in0 - static_cast<float>(before[axis]);  // which take() clamps to the edges
        if (mode == reflect) place = last - abs(last - abs(place));
        if (mode == circular) place = remainder_of(place, size);
        x = x.take(axis, arrays::iota(call.graph(), before[axis] + size + after[axis]).map(place));
    }
    return one(x);
}

Results roll(Call& call) {
    const Array x = call.input(0);
    const int axis = call.axis(x);
    const int64_t size = x.size(axis), moved = (call.integer("shift") % size + size) % size;
    if (moved == 0) return one(x);
    return one(arrays::concat({x.slice(axis, size - moved, moved), x.slice(axis, 0, size - moved)}, axis));
}

Results flip(Call& call) {
    const Array x = call.input(0);
    return one(x.flip(call.axis(x)));
}

template <bool LOWER>
Results triangle(Call& call) {
    const Array x = call.input(0);
    const Expression above = in2 - in1 - static_cast<float>(call.integer("diagonal", 0));
    const Array rows = arrays::iota(call.graph(), x.size(-2)).reshape({x.size(-2), 1});
    return one(map(where(LOWER ? less_equal(above, 0) : less_equal(0, above), in0, call.number("fill", 0)),
                   {x, rows, arrays::iota(call.graph(), x.size(-1))}));
}

Results diag(Call& call) {
    const Array x = call.input(0), rows = x.rows();
    const int64_t size = x.size(-1);
    Sizes sizes = x.sizes();
    sizes.push_back(size);
    return one(rows.folded({{{rows.size(0), arrays::count_of(Sizes{size, size})}, {size, size + 1}}}, sizes));
}

Results set_slice(Call& call) {
    const Array x = call.input(0), part = call.input(1);
    const Sizes before = call.for_each_axis("start", x.rank(), {}, 0);
    Sizes after;
    for (int axis = 0; axis < std::min(x.rank(), part.rank()); axis++)
        after.push_back(x.size(axis) - part.size(axis) - before[axis]);
    if (part.rank() != x.rank() || std::ranges::min(after) < 0)
        return fail("the part does not fit at {}", arrays::to_string(before));
    const Array is_new = arrays::full(call.graph(), part.sizes(), 1).pad(before, after);
    return one(map(where(in0, in1, in2), {is_new, part.pad(before, after), x}));
}

constexpr Definition shaping_definitions[] = {
    {"arange", 0, 0, 0, arange},
    {"full", 0, 0, 0, full},
    {"reshape", 1, 1, 0, reshape},
    {"permute", 1, 1, 0, permute, true},
    {"slice", 1, 1, 1, slice, true},
    {"strided", 1, 1, 0, strided, true},
    {"broadcast", 1, 1, 0, [](Call& call) { return one(call.input(0).broadcast(call.integers("shape", {}, 1))); },
     true},
    {"concat", 1, SIZE_MAX, 1, concat},
    {"tile", 1, 1, 1, tile, true},
    {"pad", 1, 1, 1, pad, true},
    {"roll", 1, 1, 1, roll, true},
    {"flip", 1, 1, 1, flip, true},
    {"tril", 1, 1, 2, triangle<true>},
    {"triu", 1, 1, 2, triangle<false>},
    {"diag", 1, 1, 1, diag},
    {"set_slice", 2, 2, 1, set_slice},
};

}  // namespace

std::span<const Definition> shaping_ops() { return shaping_definitions; }

}  // namespace skiff::tensor
