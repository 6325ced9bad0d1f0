// Convolution as an implicit product: the windows are read from the image as they are multiplied, and never stored.
#include "kernels/portable/convolution.h"

#include "kernels/portable/product.h"

namespace skiff::portable {
namespace {

using op::Convolution;
static_assert(int{Convolution::x} == op::MatMul::x && int{Convolution::weight} == op::MatMul::weight);

class Windows {
public:
    Windows(Launch& launch, const Convolution& op, const Job& job)
        : op_(op), job_(job), image_(launch.input<F32>(Convolution::x)) {}

    // What a run of the weight's columns meets at a place. Past the weight's width, and in the padding, it is zero.
    Run load(U32 batch, U32 place, U32 group, U32 first_column) const {
        const Window window(op_, place);
        const int64_t elements = job_.input(Convolution::x).width();
        const Index start = Index(batch) * elements + Index(group) * (elements / op_.groups);
        Run values;
        for (int i = 0; i < run_length; i++) {
            const auto [position, is_in_image] = window.at(first_column + i);
            const Bool is_inside = is_in_image && first_column + i < job_.input(Convolution::weight).width();
            values.push_back(choose(is_inside, image_[start + choose(is_inside, position, U32(0))], F32(0)));
        }
        return values;
    }

private:
    const Convolution& op_;
    const Job& job_;
    Input<F32> image_;
};

bool convolves_on_tiles(const Convolution& op, const Job& job) {
    return op.groups == 1 && filter_count(job) >= tile_size && job.gpu.matrix_tiles && SquareProduct::suits(job.gpu);
}

// An invocation for each element of the result.
PortableLaunch convolve_directly(const Convolution& op, const Job& job) {
    Launch launch(job, "convolution", 128);
    const Windows windows(launch, op, job);
    const Matrix weight(launch, job, Convolution::weight);
    const Output<F32> output = launch.output();
    const int64_t results = job.output().width(), places = place_count(job);
    return launch.for_each(job.output().shape[0], results, [&](Index element) {
        const U32 batch = U32(element / results), own = U32(element % results), filter = own / places;
        Var<F32> sum(0);
        loop(0, weight.width(), run_length, [&](U32 column) {
            const Run values = windows.load(batch, own % places, filter / (filter_count(job) / op.groups), column);
            const Run factors = weight.load(filter, column);
            for (int i = 0; i < std::min<int64_t>(run_length, weight.width()); i++)
                sum = fma(values[i], factors[i], sum);
        });
        output[element] = sum.get();
    });
}

// The rows of x are the places of all images, and each has its image's unit.
PortableLaunch convolve_on_tiles(const Convolution& op, const Job& job) {
    constexpr int size = SquareProduct::size;
    Launch launch(job, "convolution_tiles", SquareProduct::subgroups * job.gpu.subgroup_size);
    const SquareProduct square(launch, job);
    const Windows windows(launch, op, job);
    const Output<F32> output = launch.output();
    const int64_t filters = filter_count(job), places = place_count(job), rows = job.output().size(0) * places;
    const int64_t filter_squares = ceil_div(filters, size), squares = ceil_div(rows, size) * filter_squares;

    when(workgroup_index() < squares, [&] {
        const U32 first_row = workgroup_index() / filter_squares * size;
        const U32 first_filter = workgroup_index() % filter_squares * size;
        const auto row_of = [&](U32 r) { return min(first_row + r, U32(rows - 1)); };
        const auto emit = [&](U32 r, U32 f, F32 product) {
            const U32 row = first_row + r, filter = first_filter + f;
            when(row < rows && filter < filters,
                 [&] { output[(Index(row / places) * filters + filter) * places + row % places] = product; });
        };
        square.compute(
            [&](U32 r) { return Index(row_of(r) / places); },
            [&](U32 f) { return Index(min(first_filter + f, U32(filters - 1))); }, emit,
            [&](U32 r, U32 column) { return windows.load(row_of(r) / places, row_of(r) % places, 0, column); });
    });
    return launch.finish(squares);
}

// The kernels read the filters as the rows of a matrix.
Node with_flat_filters(Node node) {
    TensorType& filters = node.inputs[Convolution::weight].type;
    filters.shape = {filters.size(0), filters.inner_elements()};
    return node;
}

}  // namespace

Window::Window(const Convolution& op, U32 place) : op_(op), corner_(op.axes.size(), 0) {
    for (size_t i = op.axes.size(); i-- > 0; place = place / op.axes[i].places())
        corner_[i] = place % op.axes[i].places() * op.axes[i].stride - op.axes[i].padding;
}

Window::Element Window::at(U32 column) const {
    Element element = {0, true};
    int64_t pitch = 1;
    for (size_t index = op_.axes.size(); index-- > 0;) {
        const Convolution::Axis& axis = op_.axes[index];
        const U32 along = corner_[index] + column % axis.taps * axis.dilation;
        if (axis.padding > 0) element.is_inside = element.is_inside && along < axis.size;
        element.position = element.position + along * pitch;
        pitch *= axis.size;
        column = column / axis.taps;
    }
    element.position = element.position + column * pitch;
    return element;
}

int64_t scratch_bytes(const Convolution& op, const Job& given) {
    const Node node = with_flat_filters(given.node);
    const Job job = {node, given.bounds, given.gpu};
    if (convolves_staged(op, job)) return staged_convolution_bytes(op, job);
    return convolves_on_tiles(op, job) ? unit_bytes(job) : 0;
}

Launches build(const Convolution& op, const Job& given) {
    const Node node = with_flat_filters(given.node);
    const Job job = {node, given.bounds, given.gpu};
    if (convolves_staged(op, job)) return convolve_staged(op, job);
    if (!convolves_on_tiles(op, job)) return {convolve_directly(op, job)};
    return {find_units(job, op.weight), find_units(job, op.x), convolve_on_tiles(op, job)};
}

}  // namespace skiff::portable
