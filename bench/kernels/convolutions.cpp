#include "cases.h"
#include "check/evaluate.h"
#include "check/sweep_builder.h"

namespace skiff::bench {
namespace {

using namespace checks;

std::vector<float> repeated_to(const std::vector<float>& some, int64_t count) {
    std::vector<float> all(count);
    for (int64_t i = 0; i < count; i++) all[i] = some[i % std::ssize(some)];
    return all;
}

// Its images repeat, so that the reference has few to work out.
Problem convolution_batch(const op::Convolution& op, Random& random) {
    constexpr int64_t batch = 32, period = 3;
    const std::vector<float> images = random.bell(period * op.image_elements());
    const SharedBytes filters = random.stored(Format::f16, op.channels * op.terms(), 1);
    const auto of_images = [&](int64_t count) {
        Problem problem = {.tolerance = tolerance_for(Format::f16)};
        const Value x =
            problem.constant({count, op.image_elements()}, repeated_to(images, count * op.image_elements()));
        const Shape shape = {op.channels, op.channels, op.axes[0].taps, op.axes[1].taps};
        problem.graph.add_output(
            problem.graph.apply(op, {x, problem.constant(Format::f16, shape, filters, Use::filters)}));
        problem.add_launch({});
        return problem;
    };
    Problem problem = of_images(batch);
    if (const Result<std::vector<Outputs>> known = evaluate(of_images(period)))
        problem.launches[0].expected = {repeated_to((*known)[0][0], std::ssize((*known)[0][0]) / period * batch)};
    return problem;
}

}  // namespace

// ResNet-50's with 3 x 3 taps.
void add_convolutions(std::vector<Benchmark>& list) {
    for (int64_t channels = 64; channels <= 512; channels *= 2) {
        for (int64_t stride = 1; stride <= (channels == 64 ? 1 : 2); stride++) {
            const op::Convolution::Axis axis = {56 * 64 / channels * stride, 3, stride, 1};
            const op::Convolution op = {{axis, axis}, channels};
            list.push_back({fmt::format("convolution/{0}x{1}x{1} stride {2}", channels, axis.size, stride),
                            op::Convolution::name, [op](Random& random) { return convolution_batch(op, random); }});
        }
    }
}

}  // namespace skiff::bench
