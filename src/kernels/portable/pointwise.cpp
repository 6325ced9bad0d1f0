// The kernels whose invocations work alone.
#include "kernels/portable/kernels.h"
#include "kernels/portable/matrix.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

constexpr int pointwise_group_size = 128;

// Where a broadcast operand keeps the value for one element of the result.
Index broadcast_position(const Shape& operand, const Shape& result, Index element) {
    if (operand == result) return element;
    Index position = 0;
    int64_t operand_stride = 1, result_stride = 1;
    for (size_t back = 1; back <= operand.size(); back++) {
        const Dim &own = operand[operand.size() - back], &full = result[result.size() - back];
        if (own != Dim(1)) {
            const Index above = element / result_stride;
            position = (back == result.size() ? above : above % full.size) * operand_stride + position;
        }
        operand_stride *= own.size;
        result_stride *= full.size;
    }
    return position;
}

F32 sign(F32 x) { return choose(x > 0, F32(1), choose(x < 0, F32(-1), F32(0))); }
F32 floor(F32 x) { return choose(round(x) > x, round(x) - 1, round(x)); }
F32 one_if(Bool condition) { return choose(condition, F32(1), F32(0)); }

}  // namespace

F32 evaluate(const Expression& expression, const std::vector<F32>& operands) {
    using Function = Expression::Function;
    std::vector<F32> stack;
    const auto combine = [&](auto function) {
        const F32 right = stack.back();
        stack.pop_back();
        stack.back() = function(stack.back(), right);
    };
    for (const Expression::Term& term : expression.terms()) {
        switch (term.function) {
            case Function::operand: stack.push_back(operands[term.operand]); break;
            case Function::constant: stack.emplace_back(term.constant); break;
            case Function::add: combine(std::plus()); break;
            case Function::subtract: combine(std::minus()); break;
            case Function::multiply: combine(std::multiplies()); break;
            case Function::divide: combine(std::divides()); break;
            case Function::exp: stack.back() = exp(stack.back()); break;
            case Function::sqrt: stack.back() = sqrt(stack.back()); break;
            case Function::log: stack.back() = log(stack.back()); break;
            case Function::tanh: stack.back() = tanh(stack.back()); break;
            case Function::sigmoid: stack.back() = sigmoid(stack.back()); break;
            case Function::softplus: stack.back() = softplus(stack.back()); break;
            case Function::abs: stack.back() = abs(stack.back()); break;
            case Function::sign: stack.back() = sign(stack.back()); break;
            case Function::sin: stack.back() = sin(stack.back()); break;
            case Function::cos: stack.back() = cos(stack.back()); break;
            case Function::floor: stack.back() = floor(stack.back()); break;
            case Function::detach: break;
            case Function::less: combine([](F32 a, F32 b) { return one_if(a < b); }); break;
            case Function::less_equal: combine([](F32 a, F32 b) { return one_if(a <= b); }); break;
            case Function::equal: combine([](F32 a, F32 b) { return one_if(a == b); }); break;
            case Function::where: {
                const F32 otherwise = stack.back();
                stack.pop_back();
                combine([&](F32 condition, F32 a) { return choose(condition == 0, otherwise, a); });
                break;
            }
            case Function::min: combine([](F32 a, F32 b) { return min(a, b); }); break;
            case Function::max: combine([](F32 a, F32 b) { return max(a, b); }); break;
        }
    }
    return stack.back();
}

Launches build(const op::Elementwise& op, const Job& job) {
    Launch launch(job, "elementwise", pointwise_group_size);
    const int count = op.expression.operand_count();
    std::vector<Input<F32>> inputs;
    inputs.reserve(count);
    for (int slot = 0; slot < count; slot++) inputs.push_back(launch.input<F32>(slot));
    const Output<F32> output = launch.output();
    const Shape& shape = job.output().shape;
    return {launch.for_each(shape[0], job.output().inner_elements(), [&](Index element) {
        std::vector<F32> operands;
        operands.reserve(count);
        for (int slot = 0; slot < count; slot++)
            operands.push_back(inputs[slot][broadcast_position(job.input(slot).shape, shape, element)]);
        output[element] = evaluate(op.expression, operands);
    })};
}

Launches build(const op::Copy& op, const Job& job) {
    Launch launch(job, "copy", pointwise_group_size);
    const Input<F32> x = launch.input<F32>(op::Copy::x);
    const Output<F32> output = launch.output();
    return {launch.for_each(job.output().shape[0], job.output().inner_elements(), [&](Index element) {
        Index above = element, position = op.offset;
        for (auto axis = op.axes.rbegin(); axis != op.axes.rend(); ++axis) {
            position = position + above % axis->size * axis->stride;
            above = above / axis->size;
        }
        output[element] = x[above * job.input(op::Copy::x).inner_elements() + position];
    })};
}

Launches build(const op::Concat& op, const Job& job) {
    Launch launch(job, "concat", pointwise_group_size);
    std::vector<Input<F32>> parts;
    parts.reserve(job.node.inputs.size());
    for (int slot = 0; slot < std::ssize(job.node.inputs); slot++) parts.push_back(launch.input<F32>(slot));
    const Output<F32> output = launch.output();
    const int64_t run = op.run_of(job.output());
    return {launch.for_each(job.output().shape[0], job.output().inner_elements(), [&](Index element) {
        Index within = element % run;  // wraps around before a part's start
        for (int slot = 0; slot < std::ssize(parts); slot++) {
            const int64_t count = op.run_of(job.input(slot));
            when(within < count, [&] { output[element] = parts[slot][element / run * count + within]; });
            within = within - count;
        }
    })};
}

Launches build(const op::Gather& /*op*/, const Job& job) {
    Launch launch(job, "gather", pointwise_group_size);
    const Matrix table(launch, job, op::Gather::table);
    const Input<I32> indices = launch.input<I32>(op::Gather::indices);
    const Output<F32> output = launch.output();
    const int64_t width = table.width(), runs = ceil_div(width, run_length);
    return {launch.for_each(job.output().shape[0], runs, [&](Index item) {
        const Index row = item / runs;
        const U32 column = U32(item % runs) * run_length;
        const Run values = table.load(U32(indices[row]), column);
        const Index first = row * width + column;
        if (width % run_length == 0) {
            for (int i = 0; i < run_length; i += 4) output.store4(first + i, four_of(values, i));
        } else {
            for (int i = 0; i < run_length; i++) when(column + i < width, [&] { output[first + i] = values[i]; });
        }
    })};
}

RopeStep::RopeStep(const op::Rope& op, Launch& launch, const Job& job, int positions_slot, int frequencies_slot)
    : op_(op),
      positions_(launch.input<I32>(positions_slot)),
      frequencies_(launch.input<F32>(frequencies_slot)),
      pairs_(job.input(frequencies_slot).size(0)),
      axes_(job.input(frequencies_slot).width()) {}

Turn RopeStep::turn(Index token, U32 column) const {
    const U32 offset_column = column - op_.offset;  // wraps around before the offset
    const Bool applies = offset_column < 2 * pairs_;
    const U32 within = choose(applies, offset_column, 0);
    const int64_t distance = op_.split_halves ? pairs_ : 1;
    const U32 pair = op_.split_halves ? within % pairs_ : within / 2;
    const Bool is_first = op_.split_halves ? within < pairs_ : within % 2 == 0;
    F32 angle = 0;
    for (int64_t axis = 0; axis < axes_; axis++)
        angle = angle + F32(positions_[token * axes_ + axis]) * frequencies_[pair * axes_ + axis];
    const F32 sine = sin(angle);
    return {applies,
            column,
            choose(applies, choose(is_first, column + distance, column - distance), column),
            cos(angle),
            choose(is_first, -sine, sine),
            op_.magnitude};
}

Launches build(const op::Rope& op, const Job& job) {
    Launch launch(job, "rope", pointwise_group_size);
    const Input<F32> x = launch.input<F32>(op::Rope::x);
    const RopeStep rope(op, launch, job, op::Rope::positions, op::Rope::frequencies);
    const Output<F32> output = launch.output();
    const TensorType& heads = job.output();
    return {launch.for_each(heads.shape[0], heads.inner_elements(), [&](Index element) {
        const U32 own = U32(element % heads.width());
        output[element] = rope.turn(element / heads.inner_elements(), own).apply([&](U32 column) {
            return x[element - own + column];
        });
    })};
}

}  // namespace skiff::portable
