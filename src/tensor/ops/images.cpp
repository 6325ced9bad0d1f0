// The ops on signals, images and volumes, which are [B, C, sizes..] unless they say otherwise.
#include <cmath>
#include <numeric>

#include "base/numeric.h"
#include "graph/arrays/convolution.h"
#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

using arrays::Window;

Sizes spatial_sizes(const Array& x) { return {x.sizes().begin() + 2, x.sizes().end()}; }

Window read_window(Call& call, const Sizes& sizes, const Sizes& taps, const Sizes& usual_stride = {1}) {
    const Sizes strides = call.for_each_axis("stride", sizes.size(), usual_stride, 1);
    const Sizes paddings = call.for_each_axis("padding", sizes.size(), Sizes{0}, 0);
    const Sizes dilations = call.for_each_axis("dilation", sizes.size(), Sizes{1}, 1);
    Window window;
    for (size_t i = 0; i < sizes.size(); i++)
        window.push_back({sizes[i], taps[i], strides[i], paddings[i], dilations[i]});
    return window;
}

Status check_window(const Window& window) {
    for (const auto& axis : window) SKIFF_TRY(axis.check());
    return {};
}

Results with_channel_bias(const Array& y, const Array& bias) {
    if (!bias) return one(y);
    if (bias.sizes() != Sizes{y.size(1)}) return fail("the bias is not [{}]", y.size(1));
    return one(map(in0 + in1, {y.around(1), bias.reshape({y.size(1), 1})}).reshape(y.sizes()));
}

Results conv(Call& call) {
    const Array x = call.input(0), weight = call.stored(1);
    const int64_t groups = call.integer("groups", 1, 1);
    if (weight.rank() != x.rank() || x.size(1) % groups != 0 || weight.size(1) != x.size(1) / groups)
        return fail("the weight is not [O, {} / {}] and a window of {} axes", x.size(1), groups, x.rank() - 2);
    const Window window = read_window(call, spatial_sizes(x), spatial_sizes(weight));
    SKIFF_TRY(check_window(window));
    return with_channel_bias(convolve(x, weight, window, groups), call.input(2));
}

Results conv_transpose(Call& call) {
    const Array x = call.input(0), weight = call.stored(1);
    const int64_t groups = call.integer("groups", 1, 1);
    if (weight.rank() != x.rank() || weight.size(0) != x.size(1) || x.size(1) % groups != 0)
        return fail("the weight is not [{}, O / {}] and a window of {} axes", x.size(1), groups, x.rank() - 2);
    Window window = read_window(call, Sizes(x.rank() - 2, INT64_MAX / 2), spatial_sizes(weight));
    SKIFF_TRY(check_window(window));
    const Sizes extra = call.for_each_axis("output_padding", window.size(), Sizes{0}, 0);
    for (int i = 0; i < std::ssize(window); i++) {
        auto& axis = window[i];
        if (extra[i] >= axis.stride) return fail("output_padding must be below the stride");
        axis.size = (x.size(2 + i) - 1) * axis.stride + axis.reach() - 2 * axis.padding + extra[i];
        if (axis.size < 1) return fail("the padding leaves nothing");
    }
    return with_channel_bias(convolve_transposed(x, weight, window, groups), call.input(2));
}

Results unfold(Call& call) {
    const Array x = call.input(0);
    const Window window = read_window(call, spatial_sizes(x), call.for_each_axis("window", x.rank() - 2, {}, 1));
    SKIFF_TRY(check_window(window));
    return one(arrays::unfold(x, window));
}

Results fold(Call& call) {
    const Array patches = call.input(0);
    const int axes = patches.rank() / 2 - 1;
    if (patches.rank() % 2 != 0) return fail("it needs [B, places.., C, taps..]");
    const Window window = read_window(call, call.for_each_axis("size", axes, {}, 1),
                                      {patches.sizes().end() - axes, patches.sizes().end()});
    SKIFF_TRY(check_window(window));
    for (int i = 0; i < axes; i++)
        if (window[i].places() != patches.size(1 + i))
            return fail("a size of {} has {} places for the window", window[i].size, window[i].places());
    return one(arrays::fold(patches, window));
}

template <bool AVERAGES>
Results pool(Call& call) {
    const Array x = call.input(0);
    const Sizes taps = call.for_each_axis("window", x.rank() - 2, {}, 1);
    const Window window = read_window(call, spatial_sizes(x), taps, taps);
    SKIFF_TRY(check_window(window));
    Sizes sizes = {x.size(0), x.size(1)};
    for (const auto& axis : window) sizes.push_back(axis.places());
    // With each channel as an image of its own, the results come out in order.
    const auto windows_of = [&](const Array& images) {
        const Array patches = arrays::unfold(images, window);
        return patches.reshape(
            {patches.size(0), arrays::count_of(std::span(sizes).subspan(2)), arrays::count_of(taps)});
    };
    Sizes planes = x.sizes_with(1, 1);
    planes[0] = x.size(0) * x.size(1);
    const Array patches = windows_of(x.reshape(planes));
    if (AVERAGES) return one(patches.sum({2}).map(in0 / static_cast<float>(patches.size(2))).reshape(sizes));
    planes[0] = 1;
    const Array is_inside = windows_of(arrays::full(call.graph(), planes, 1));
    return one(map(where(in0, in1, -INFINITY), {is_inside, patches}).max({2}).reshape(sizes));
}

struct Resampling {
    enum Mode { nearest, linear, cubic } mode;
    bool aligns_corners, antialiases;

    // Keys' kernel, as PyTorch has it without antialiasing and as Pillow does with it.
    Expression weight_at(const Expression& distance) const {
        const float a = antialiases ? -0.5f : -0.75f;
        const Expression d = abs(distance);
        if (mode == linear) return max(1 - d, 0);
        return where(less(d, 1), ((a + 2) * d - (a + 3)) * d * d + 1,
                     where(less(d, 2), a * (((d - 5) * d + 8) * d - 4), 0));
    }

    Array along(const Array& x, int axis, int64_t size) const {
        const auto from = static_cast<float>(x.size(axis)), to = static_cast<float>(size);
        const float scale = !aligns_corners ? from / to : size > 1 ? (from - 1) / (to - 1) : 0;
        const Array targets = arrays::iota(x.graph(), size);
        if (mode == nearest) return x.take(axis, targets.map(floor(in0 * scale)));

        const float stretch = antialiases ? std::max(scale, 1.0f) : 1, radius = (mode == linear ? 1 : 2) * stretch;
        const auto taps = static_cast<int64_t>(std::ceil(2 * radius));
        const Array centers =
            targets.map(aligns_corners ? in0 * scale : (in0 + 0.5f) * scale - 0.5f).reshape({size, 1});
        const Array places = map(floor(in0 - radius) + 1 + in1, {centers, arrays::iota(x.graph(), taps)});
        Array weights = map(weight_at((in0 - in1) / stretch), {places, centers});
        if (antialiases) {
            weights = map(in0 * less_equal(0, in1) * less(in1, from), {weights, places});
            weights = map(in0 / in1, {weights, weights.sum({1})});
        }
        const Array lines = x.around(axis);
        const Array terms =
            lines.take(1, places.reshape({places.elements()})).reshape({lines.size(0), size, taps, lines.size(2)});
        return map(in0 * in1, {terms, weights.reshape({size, taps, 1})}).sum({2}).reshape(x.sizes_with(axis, size));
    }
};

Results resize(Call& call) {
    Array x = call.input(0);
    const Sizes sizes = call.integers("size", {}, 1);
    const Resampling resampling = {static_cast<Resampling::Mode>(call.choice("mode", {"nearest", "linear", "cubic"})),
                                   call.flag("align_corners"), call.flag("antialias")};
    if (std::ssize(sizes) > x.rank()) return fail("size has more values than there are axes");
    if (resampling.mode == Resampling::nearest && (resampling.aligns_corners || resampling.antialiases))
        return fail("the mode nearest has neither align_corners nor antialias");
    for (int back = 1; back <= std::ssize(sizes); back++)
        if (x.size(-back) != sizes.end()[-back]) x = resampling.along(x, -back, sizes.end()[-back]);
    return one(x);
}

// [B, H, W, C] -> [B * windows, size, size, C]
Results to_windows(Call& call) {
    const Array x = call.input(0);
    const int64_t size = call.integer("size", {}, 1);
    if (x.rank() != 4) return fail("it needs [B, H, W, C]");
    const int64_t down = ceil_div(x.size(1), size), across = ceil_div(x.size(2), size);
    const Array padded = x.pad({0, 0, 0, 0}, {0, down * size - x.size(1), across * size - x.size(2), 0});
    return one(padded.reshape({x.size(0), down, size, across, size, x.size(3)})
                   .swap_axes(2, 3)
                   .reshape({x.size(0) * down * across, size, size, x.size(3)}));
}

Results from_windows(Call& call) {
    const Array x = call.input(0);
    const int64_t height = call.integer("height", {}, 1), width = call.integer("width", {}, 1), size = x.size(1);
    const int64_t down = ceil_div(height, size), across = ceil_div(width, size), batches = x.size(0) / (down * across);
    if (x.rank() != 4 || x.size(2) != size || x.size(0) % (down * across) != 0)
        return fail("these are not the windows of images of {} by {}", height, width);
    const Array padded = x.reshape({batches, down, across, size, size, x.size(3)}).swap_axes(2, 3);
    return one(padded.reshape({batches, down * size, across * size, x.size(3)}).slice(1, 0, height).slice(2, 0, width));
}

constexpr Definition image_definitions[] = {
    {"conv", 2, 3, 3, conv},     {"conv_transpose", 2, 3, 3, conv_transpose}, {"unfold", 1, 1, 3, unfold},
    {"fold", 1, 1, 4, fold},     {"max_pool", 1, 1, 3, pool<false>},          {"average_pool", 1, 1, 3, pool<true>},
    {"resize", 1, 1, 1, resize}, {"to_windows", 1, 1, 4, to_windows},         {"from_windows", 1, 1, 4, from_windows},
};

}  // namespace

std::span<const Definition> image_ops() { return image_definitions; }

}  // namespace skiff::tensor
