#include "graph/arrays/convolution.h"

#include <functional>

#include "base/numeric.h"

namespace skiff::arrays {
namespace {

// [first, second, and a size for each axis]
template <class SizeOf>
Sizes spatial(int64_t first, int64_t second, const Window& window, const SizeOf& size_of) {
    Sizes sizes = {first, second};
    for (const op::Convolution::Axis& axis : window) sizes.push_back(std::invoke(size_of, axis));
    return sizes;
}

int64_t padded_size(const op::Convolution::Axis& axis) { return axis.size + 2 * axis.padding; }

op::Copy walk_of_windows(const Sizes& padded, const Window& window) {
    const auto pitch = [&](size_t axis) { return count_of(std::span(padded).subspan(axis + 1)); };
    const auto run = [&](int64_t size, size_t axis, int64_t step) {
        return op::Copy::Axis{size, checked_multiply(pitch(axis), step).value_or(INT64_MAX)};
    };
    op::Copy walk = {{run(padded[0], 0, 1)}};
    for (size_t i = 0; i < window.size(); i++) walk.axes.push_back(run(window[i].places(), 2 + i, window[i].stride));
    walk.axes.push_back(run(padded[1], 1, 1));
    for (size_t i = 0; i < window.size(); i++) walk.axes.push_back(run(window[i].taps, 2 + i, window[i].dilation));
    return walk;
}

// x[T, G * K] by weight[G, N, K] -> [T, G * N].
Array grouped_product(const Array& x, const Array& weight) {
    if (weight.size(0) == 1) return linear(x, weight.rows());
    return linear_by_head(x.reshape({x.size(0), weight.size(0), weight.size(2)}), weight)
        .reshape({x.size(0), weight.size(0) * weight.size(1)});
}

}  // namespace

Array unfold(const Array& x, const Window& window) {
    const Sizes margins = spatial(0, 0, window, &op::Convolution::Axis::padding);
    const Array padded = x.pad(margins, margins);
    return padded.strided(walk_of_windows(padded.sizes(), window));
}

Array fold(const Array& patches, const Window& window) {
    const int axes = static_cast<int>(window.size());
    const Sizes padded = spatial(patches.size(0), patches.size(1 + axes), window, padded_size);
    const Array whole = patches.folded(walk_of_windows(padded, window), padded);
    op::Copy inside = {whole.axes()};
    for (int i = 0; i < axes; i++) {
        inside.axes[2 + i].size = window[i].size;
        inside.offset += window[i].padding * inside.axes[2 + i].stride;
    }
    return whole.strided(inside);
}

Array convolve(const Array& x, const Array& weight, const Window& window, int64_t groups) {
    const Array images = x.reshape({x.size(0), x.elements() / x.size(0)});
    return apply(x.graph(), op::Convolution{window, x.size(1), groups}, {images, weight},
                 spatial(x.size(0), weight.size(0), window, &op::Convolution::Axis::places));
}

Array convolve_transposed(const Array& x, const Array& weight, const Window& window, int64_t groups) {
    const Array pixels = x.around(1).swap_axes(1, 2).rows();
    const Array filters =
        weight.floats().reshape({groups, weight.size(0) / groups, weight.elements() / weight.size(0)});
    Sizes patches = {x.size(0)};
    for (const auto& axis : window) patches.push_back(axis.places());
    patches.push_back(weight.size(1) * groups);
    for (const auto& axis : window) patches.push_back(axis.taps);
    return fold(grouped_product(pixels, filters.swap_axes(1, 2)).reshape(patches), window);
}

Array expand(const op::Convolution& convolution, const Array& x, const Array& weight) {
    const auto& [window, channels, groups] = convolution;
    const int64_t batches = x.size(0), outputs = weight.size(0), width = groups * convolution.terms();
    const Array patches = unfold(x.reshape(spatial(batches, channels, window, &op::Convolution::Axis::size)), window);
    const Array product = grouped_product(patches.reshape({patches.elements() / width, width}),
                                          weight.reshape({groups, outputs / groups, convolution.terms()}));
    return product.reshape({batches, product.size(0) / batches, outputs}).swap_axes(1, 2);
}

}  // namespace skiff::arrays
