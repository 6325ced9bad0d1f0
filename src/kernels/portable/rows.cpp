// The kernels in which a workgroup shares the last axis.
#include <cmath>

#include "kernels/portable/kernels.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

int group_size_for(int64_t width) { return width > 1024 ? 256 : 64; }

// The whole of a kernel with one workgroup for each row of `type`.
PortableLaunch for_each_row(Launch& launch, const Job& job, const TensorType& type,
                            const std::function<void(Index)>& body) {
    // A column's number would wrap on its step past the row's end, and the loop would never stop.
    if (type.width() > (int64_t{1} << 32) - workgroup_size()) return {};
    const U32 row = workgroup_index();
    when(row < launch.real_size(row_axis(type)) * rows_per_index(type), [&] { body(row); });
    return launch.finish(row_axis(type).bound(job.bounds) * rows_per_index(type));
}

// ResidualNorm has the slots of Norm, and then its own.
PortableLaunch normalize(const op::Norm& op, const Job& job) {
    const int64_t width = job.output().width();
    Launch launch(job, "norm", group_size_for(width));
    const Input<F32> x = launch.input<F32>(op::Norm::x);
    const auto weight = launch.optional_input<F32>(op::Norm::weight), bias = launch.optional_input<F32>(op::Norm::bias);
    const bool adds = job.node.as<op::ResidualNorm>() != nullptr;
    const auto residual = adds ? launch.optional_input<F32>(op::ResidualNorm::residual) : std::nullopt;
    const auto factor = adds ? launch.optional_input<F32>(op::ResidualNorm::scale) : std::nullopt;
    const Output<F32> output = launch.output();
    return for_each_row(launch, job, job.output(), [&](Index row) {
        const Index start = row * width;
        const F32 mean = op.centered ? sum_over_row(width, [&](U32 column) { return x[start + column]; }) / width : 0;
        const F32 squares = sum_over_row(width, [&](U32 column) {
            const F32 deviation = x[start + column] - mean;
            return deviation * deviation;
        });
        const F32 scale = 1 / sqrt(squares / width + op.epsilon);
        loop(invocation(), width, workgroup_size(), [&](U32 column) {
            F32 value = (x[start + column] - mean) * scale;
            if (weight) value = value * (*weight)[column];
            if (bias) value = value + (*bias)[column];
            if (residual) value = value + (*residual)[start + column];
            if (factor) value = value * (*factor)[0];
            output[start + column] = value;
        });
    });
}

}  // namespace

F32 sum_over_row(int64_t width, const std::function<F32(U32)>& term) {
    Var<F32> sum(0);
    loop(invocation(), width, workgroup_size(), [&](U32 column) { sum += term(column); });
    return team_reduce(Reduction::sum, workgroup_size(), sum);
}

float transform_blocks(const Shared<F32>& values, int64_t count, int64_t block) {
    // An invocation takes four values through two stages, or the two of a last, odd one.
    for (int distance = 1; distance < block; distance *= 4) {
        const int size = 2 * distance < block ? 4 : 2;
        barrier();
        loop(invocation(), count / size, workgroup_size(), [&](U32 item) {
            const U32 first = item / distance * (size * distance) + item % distance;
            std::vector<F32> own;
            own.reserve(size);
            for (int i = 0; i < size; i++) own.push_back(values[first + i * distance]);
            for (int step = 1; step < size; step *= 2)
                for (int i = 0; i < size; i++)
                    if (!(i & step))
                        std::tie(own[i], own[i + step]) = std::pair(own[i] + own[i + step], own[i] - own[i + step]);
            for (int i = 0; i < size; i++) values[first + i * distance] = own[i];
        });
    }
    barrier();
    return 1 / std::sqrt(static_cast<float>(block));
}

Launches build(const op::Sum& /*op*/, const Job& job) {
    const TensorType& type = job.input(op::Sum::x);
    Launch launch(job, "sum", group_size_for(type.width()));
    const Input<F32> x = launch.input<F32>(op::Sum::x);
    const Output<F32> output = launch.output();
    return {for_each_row(launch, job, type, [&](Index row) {
        const F32 sum = sum_over_row(type.width(), [&](U32 column) { return x[row * type.width() + column]; });
        when(invocation() == 0, [&] { output[row] = sum; });
    })};
}

Launches build(const op::Maximum& op, const Job& job) {
    const TensorType& type = job.input(op.x);
    Launch launch(job, "maximum", group_size_for(type.width()));
    const Input<F32> x = launch.input<F32>(op.x);
    const Output<F32> output = launch.output();
    return {for_each_row(launch, job, type, [&](Index row) {
        Var<F32> own(-INFINITY);
        loop(invocation(), type.width(), workgroup_size(), [&](U32 i) { own = max(own, x[row * type.width() + i]); });
        const F32 greatest = team_reduce(Reduction::max, workgroup_size(), own);
        when(invocation() == 0, [&] { output[row] = greatest; });
    })};
}

Launches build(const op::Norm& op, const Job& job) { return {normalize(op, job)}; }
Launches build(const op::ResidualNorm& op, const Job& job) { return {normalize(op.norm, job)}; }

// A workgroup holds one block or several in its memory.
Launches build(const op::Hadamard& op, const Job& job) {
    const TensorType& type = job.input(op::Hadamard::x);
    const int span = static_cast<int>(std::max<int64_t>(op.block, 256));
    const int64_t padded_width = round_up(op.width, op.block), per_index = rows_per_index(type) * padded_width;
    Launch launch(job, "hadamard", span / 2);
    const Input<F32> x = launch.input<F32>(op::Hadamard::x);
    const Output<F32> output = launch.output();
    const Shared<F32> values(span);
    const Index first = Index(workgroup_index()) * span, end = Index(launch.real_size(row_axis(type))) * per_index;

    // Calls visit(place in `values`, position in the tensor) for the workgroup's elements in rows of this width.
    const auto for_elements = [&](int64_t width, const std::function<void(U32, Index)>& visit) {
        loop(invocation(), span, span / 2, [&](U32 place) {
            const Index padded = first + place, column = padded % padded_width;
            when(padded < end && column < width, [&] { visit(place, padded / padded_width * width + column); });
        });
    };
    when(first < end, [&] {
        loop(invocation(), span, span / 2, [&](U32 place) { values[place] = 0; });
        for_elements(type.width(), [&](U32 place, Index position) { values[place] = x[position]; });
        const float scale = transform_blocks(values, span, op.block);
        for_elements(op.width, [&](U32 place, Index position) { output[position] = values[place] * scale; });
    });
    return {launch.finish(ceil_div(row_axis(type).bound(job.bounds) * per_index, span))};
}

}  // namespace skiff::portable
