// The ops that serve programs of tensors, but for the convolution. Their invocations work alone.
#include <algorithm>
#include <cmath>

#include "kernels/portable/kernels.h"

namespace skiff::portable {
namespace {

constexpr int array_group_size = 128;

// A Copy's axis, and how far a step along it moves in the copy.
struct FoldedAxis {
    int64_t size, stride, pitch;
};

// Adds the copies of the element that lies `rest` past those that the earlier axes chose. The longest strides come
// first, so that few indices are left to try, and without overlap one.
void add_copies(std::span<const FoldedAxis> axes, Index rest, Index place, const std::function<void(Index)>& add) {
    if (axes.empty()) return when(rest == 0, [&] { add(place); });
    const FoldedAxis& axis = axes[0];
    if (axis.stride == 0)
        return loop(0, axis.size, 1,
                    [&](U32 i) { add_copies(axes.subspan(1), rest, place + Index(i) * axis.pitch, add); });
    int64_t later_reach = 0;
    for (const FoldedAxis& later : axes.subspan(1)) later_reach += (later.size - 1) * later.stride;
    const Index fitting = rest / axis.stride, highest = choose(fitting < axis.size, fitting, Index(axis.size - 1));
    const auto try_index = [&](U32 back) {
        const Index index = highest - back, left = rest - index * axis.stride;
        when(Index(back) <= highest && left <= later_reach,
             [&] { add_copies(axes.subspan(1), left, place + index * axis.pitch, add); });
    };
    const int64_t candidates = std::min(axis.size, later_reach / axis.stride + 1);
    candidates == 1 ? try_index(0) : loop(0, candidates, 1, try_index);
}

// For Take and ScatterAdd.
class IndexList {
public:
    IndexList(Launch& launch, const Job& job, int64_t size)
        : type_(job.input(op::Take::indices)), indices_(launch.input<F32>(op::Take::indices)), size_(size) {}

    U32 at(Index outer, Index entry, Index inner) const {
        const Index row = type_.size(0) > 1 ? outer * type_.size(1) + entry : entry;
        const F32 index = indices_[type_.width() > 1 ? row * type_.width() + inner : row];
        return U32(min(choose(is_nan(index), F32(0), max(index, 0)), F32(size_ - 1)));
    }

private:
    const TensorType& type_;
    Input<F32> indices_;
    int64_t size_;
};

// Unsigned keys in the order of Sort.
U32 sort_key(F32 x, bool descending) {
    const U32 bits = choose((bits_of(x) << 1) == 0, U32(0), bits_of(x));
    const U32 key =
        choose(is_nan(x), U32(UINT32_MAX), choose((bits >> 31) == 0, bits | 0x80000000u, bits ^ UINT32_MAX));
    return descending ? key ^ UINT32_MAX : key;
}

// Merges each pair of sorted runs: an element's new place follows from how many of the other run precede it.
PortableLaunch merge_runs(const op::Sort& op, const Job& job, int64_t run, Argument from, Argument to) {
    const int64_t width = job.output().width();
    Launch launch(job, "sort", array_group_size);
    const Input<F32> x = launch.input<F32>(op.x);
    const auto order = run > 1 ? std::optional(launch.bind<Input<F32>>(from)) : std::nullopt;
    const auto merged = launch.bind<Output<F32>>(to);
    return launch.for_each(job.output().shape[0], width, [&](Index element) {
        const U32 own = U32(element % width);
        const Index row = element - own;
        const auto place_at = [&](U32 rank) { return order ? U32((*order)[row + rank]) : rank; };
        const auto key_at = [&](U32 rank) { return sort_key(x[row + place_at(rank)], op.descending); };
        const U32 key = key_at(own), other = (own / run ^ 1) * run;
        Var<U32> before(0);
        const int steps = std::bit_width(static_cast<uint64_t>(run));
        loop(0, steps, 1, [&](U32 step) {
            const U32 count = before.get() + (U32(run) >> step);
            when(count <= run && other + count <= width, [&] {
                const U32 rival = key_at(other + count - 1);
                when(rival < key || (rival == key && other < own), [&] { before = count; });
            });
        });
        merged[row + (own / (2 * run) * (2 * run) + own % run + before.get())] = F32(place_at(own));
    });
}

PortableLaunch copy_first_state(const op::LinearScan& op, const Job& job) {
    Launch launch(job, "copy_state", array_group_size);
    const Input<F32> state = launch.input<F32>(op.state);
    const auto last_state = launch.bind<Output<F32>>({Argument::output, op.last_state});
    return launch.for_each(1, job.input(op.state).elements({}),
                           [&](Index element) { last_state[element] = state[element]; });
}

}  // namespace

Launches build(const op::Iota& op, const Job& job) {
    Launch launch(job, "iota", array_group_size);
    const Output<F32> output = launch.output();
    return {launch.for_each(1, op.size, [&](Index element) { output[element] = F32(U32(element)); })};
}

Launches build(const op::Convert& op, const Job& job) {
    Launch launch(job, "convert", array_group_size);
    const Input<U32> x = launch.input<U32>(op.x);
    const auto output = launch.bind<Output<U32>>({Argument::output});
    return {launch.for_each(1, job.output().elements({}), [&](Index element) {
        if (job.output().format == Format::f32) {
            output[element] = bits_of(F32(I32(x[element])));
            return;
        }
        constexpr float limit = 0x1p31f, highest_below = 0x1.fffffep30f;
        const F32 value = choose(is_nan(float_from_bits(x[element])), F32(0), float_from_bits(x[element]));
        output[element] = choose(value >= limit, U32(INT32_MAX), U32(I32(min(max(value, -limit), highest_below))));
    })};
}

Launches build(const op::Clone& op, const Job& job) {
    const auto bytes_of = [](const TensorType& type) { return stored_bytes(type.format, type.elements({})); };
    const int64_t bytes = bytes_of(job.output()), kept = job.has(op.x) ? std::min(bytes, bytes_of(job.input(op.x))) : 0;
    Launch launch(job, "clone", array_group_size);
    const auto x = launch.optional_input<U32>(op.x);
    const auto output = launch.bind<Output<U32>>({Argument::output});
    return {launch.for_each(1, ceil_div(bytes, 4), [&](Index word) {
        Var<U32> value(0);
        if (x) when(word < kept / 4, [&] { value = (*x)[word]; });
        if (kept % 4 != 0) when(word == kept / 4, [&] { value = (*x)[word] & ((1u << kept % 4 * 8) - 1); });
        output[word] = value.get();
    })};
}

Launches build(const op::Fold& op, const Job& job) {
    const int64_t terms = job.input(op.x).inner_elements();
    std::vector<FoldedAxis> axes;
    axes.reserve(op.copy.axes.size());
    int64_t pitch = terms;
    for (const auto& [size, stride] : op.copy.axes) axes.push_back({size, stride, pitch /= size});
    std::ranges::sort(axes, std::greater(), &FoldedAxis::stride);
    Launch launch(job, "fold", array_group_size);
    const Input<F32> x = launch.input<F32>(op.x);
    const Output<F32> output = launch.output();
    return {launch.for_each(job.output().shape[0], op.elements, [&](Index element) {
        const Index own = element % op.elements;
        Var<F32> sum(0);
        when(own >= op.copy.offset, [&] {
            add_copies(axes, own - op.copy.offset, element / op.elements * terms,
                       [&](Index place) { sum += x[place]; });
        });
        output[element] = sum.get();
    })};
}

Launches build(const op::Take& op, const Job& job) {
    const int64_t size = job.input(op.x).size(1), count = job.output().size(1), width = job.output().width();
    Launch launch(job, "take", array_group_size);
    const Input<F32> x = launch.input<F32>(op.x);
    const IndexList indices(launch, job, size);
    const Output<F32> output = launch.output();
    return {launch.for_each(job.output().shape[0], count * width, [&](Index element) {
        const Index outer = element / (count * width), inner = element % width;
        output[element] = x[(outer * size + indices.at(outer, element / width % count, inner)) * width + inner];
    })};
}

// An invocation has all the terms of its column, so there are no atomics, and the sums have one order.
Launches build(const op::ScatterAdd& op, const Job& job) {
    const int64_t count = job.input(op.x).size(1), width = job.output().width();
    const auto clear = [&] {
        Launch launch(job, "clear", array_group_size);
        const Output<F32> output = launch.output();
        return launch.for_each(1, job.output().elements({}), [&](Index element) { output[element] = 0; });
    };
    Launches launches = {clear()};
    Launch launch(job, "scatter_add", array_group_size);
    const Input<F32> x = launch.input<F32>(op.x);
    const IndexList indices(launch, job, op.size);
    const Output<F32> output = launch.output();
    launches.push_back(launch.for_each(job.output().shape[0], width, [&](Index column) {
        const Index outer = column / width, inner = column % width;
        loop(0, count, 1, [&](U32 entry) {
            output[(outer * op.size + indices.at(outer, entry, inner)) * width + inner] +=
                x[(outer * count + entry) * width + inner];
        });
    }));
    return launches;
}

int64_t scratch_bytes(const op::Sort& /*op*/, const Job& job) { return job.output().elements({}) * sizeof(float); }

// The order goes back and forth between the scratch and the output, and ends in the output.
Launches build(const op::Sort& op, const Job& job) {
    const int passes = std::max<int>(1, std::bit_width(static_cast<uint64_t>(job.output().width() - 1)));
    const std::array<Argument, 2> places = {{{Argument::scratch}, {Argument::output}}};
    Launches launches;
    for (int pass = 0; pass < passes; pass++)
        launches.push_back(
            merge_runs(op, job, 1 << pass, places[(passes - pass + 1) % 2], places[(passes - pass) % 2]));
    return launches;
}

// An invocation keeps one row of a head's state in its registers.
Launches build(const op::LinearScan& op, const Job& job) {
    const TensorType& type = job.output();
    const int64_t tokens = type.size(1), heads = type.size(2), rows = type.width();
    const int width = static_cast<int>(job.input(op.keys).width());
    // Beside erase and write the state would be a ninth large buffer, and WebGPU promises eight.
    const bool starts_in_output = job.has(op.state) && job.has(op.erase);
    Launches launches;
    if (starts_in_output) launches.push_back(copy_first_state(op, job));
    Launch launch(job, "linear_scan", 64);
    const auto input = [&](int slot) { return launch.optional_input<F32>(slot); };
    const auto queries = input(op.queries), keys = input(op.keys), values = input(op.values), decays = input(op.decays);
    const auto state = starts_in_output ? std::nullopt : input(op.state);
    const auto erase = input(op.erase), write = input(op.write), bonus = input(op.bonus);
    const Output<F32> output = launch.output();
    const auto last_state = launch.bind<Output<F32>>({Argument::output, op.last_state});
    launches.push_back(launch.for_each(type.shape[0], heads * rows, [&](Index item) {
        const Index batch = item / (heads * rows), head = item / rows % heads, row = item % rows;
        const Array<F32> m(width, 0);
        for (int i = 0; state && i < width; i++) m[i] = (*state)[item * width + i];
        for (int i = 0; starts_in_output && i < width; i++) m[i] = last_state[item * width + i].get();
        loop(0, tokens, 1, [&](U32 token) {
            const Index at = (batch * tokens + token) * heads + head, first = at * width;
            const F32 value = (*values)[at * rows + row];
            F32 erased = 0, result = 0;
            for (int i = 0; erase && i < width; i++) erased = fma(m[i], (*erase)[first + i], erased);
            for (int i = 0; i < width; i++) {
                const F32 old = m[i], added = value * (*keys)[first + i];
                const F32 next =
                    fma(old, (*decays)[first + i], write ? fma(erased, (*write)[first + i], added) : added);
                m[i] = next;
                result = fma((*queries)[first + i], bonus ? fma(added, (*bonus)[head * width + i], old) : next, result);
            }
            output[at * rows + row] = result;
        });
        for (int i = 0; i < width; i++) last_state[item * width + i] = m[i].get();
    }));
    return launches;
}

}  // namespace skiff::portable
