#include "kernels/portable/strip_product.h"

#include <algorithm>

#include "graph/passes.h"
#include "kernels/portable/rounded_run.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

using op::MatMul;

constexpr int usual_slices = 8;
static_assert(chunk_runs == Strips::rows);
// A token's chunk in workgroup memory: the bytes of each run, then each one's scale and sum. The padding spreads
// chunks over memory banks.
constexpr int terms_position = 4 * chunk_runs, chunk_stride = terms_position + 2 * chunk_runs + 4;

// A workgroup multiplies one strip by a few tokens. Its invocations form slices of 16, and a slice takes one chunk in
// each round. There member i rounds run i of x for them all, and multiplies the whole chunk of row i.
class IntegerKernel {
public:
    IntegerKernel(const Job& job, int output_index)
        : job_(job),
          strips_(job.input(MatMul::weight + output_index)),
          rounds_(ceil_div(strips_.chunks, job.gpu.tuning.strip_slices ? job.gpu.tuning.strip_slices : usual_slices)),
          slices_(round_up(ceil_div(strips_.chunks, rounds_), ceil_div(job.gpu.subgroup_size, Strips::rows))),
          team_tokens_(choose_team_tokens()),
          launch_(job, "strip_matvec", slices_ * Strips::rows),
          x_(launch_, job),
          product_(launch_, job, output_index),
          weight_count_(static_cast<int>(product_.weights().size())),
          staged_(team_tokens_ * slices_ * chunk_stride),
          slice_(invocation() / Strips::rows),
          member_(invocation() % Strips::rows),
          tokens_(launch_.real_size(job.output().shape[0])),
          sums_(team_tokens_ * weight_count_, 0),
          squares_(team_tokens_, 0) {}

    PortableLaunch record() {
        // Workgroups of the same strip are neighbours, so that it comes from memory once.
        const U32 token_groups = ceil_div(tokens_read(), team_tokens_);
        when(workgroup_index() < token_groups * strips_.count, [&] {
            const U32 first_token = workgroup_index() % token_groups * team_tokens_;
            const U32 first_row = workgroup_index() / token_groups * Strips::rows;
            loop(0, rounds_, 1, [&](U32 round) { add_chunk(first_token, first_row, round * slices_ + slice_); });
            write(first_token, first_row);
        });
        return launch_.finish(ceil_div(token_bound(), team_tokens_) * strips_.count);
    }

private:
    int64_t token_bound() const { return job_.output().shape[0].bound(job_.bounds); }
    // With room for one token, no load waits for the count: only the write heeds it.
    U32 tokens_read() const { return token_bound() == 1 ? U32(1) : tokens_; }
    int choose_team_tokens() const {
        const int64_t memory = job_.gpu.workgroup_memory_bytes;
        if (token_bound() == 1) return 1;
        // Without subgroups, the norm's sums take some too.
        const int wished = job_.gpu.tuning.strip_tokens;
        if (wished && wished < 2 * token_bound() && 4 * wished * slices_ * (chunk_stride + Strips::rows) <= memory)
            return wished;
        return memory >= 32 << 10 ? 4 : 2;
    }
    U32 place(U32 token, U32 slice) const { return (token * slices_ + slice) * chunk_stride; }

    void add_chunk(U32 first_token, U32 first_row, U32 chunk) const {
        const U32 column = chunk * Strips::chunk_columns + member_ * run_length;
        std::vector<std::pair<Run, F32>> inputs;
        inputs.reserve(team_tokens_);
        for (int t = 0; t < team_tokens_; t++)
            inputs.push_back(x_.load(min(first_token + t, tokens_read() - 1), min(column, x_.width() - run_length)));
        // The weights arrive while x is rounded.
        std::vector<HeldBlocks> held;
        held.reserve(weight_count_);
        for (const Matrix& weight : product_.weights())
            held.push_back(weight.fetch_chunk(first_row + member_, min(chunk, strips_.chunks - 1)));

        // Past the width, both factors repeat, and count for nothing.
        const auto if_inside = [&](F32 value) { return choose(column < x_.width(), value, 0); };
        if (rounds_ > 1) barrier();
        for (int t = 0; t < team_tokens_; t++) {
            if (x_.has_norm()) squares_[t] += if_inside(inputs[t].second);
            const RoundedRun rounded = round_to_bytes(inputs[t].first);
            const U32 terms = place(t, slice_) + terms_position + member_ * 2;
            staged_.store4(place(t, slice_) + member_ * 4, rounded.bytes);
            staged_[terms] = bits_of(if_inside(rounded.scale));
            staged_[terms + 1] = bits_of(if_inside(rounded.sum));
        }
        barrier();
        for (int run = 0; run < chunk_runs; run += 2) add_two_runs(held, run);
    }

    void add_two_runs(const std::vector<HeldBlocks>& held, int run) const {
        std::vector<CodedRun> weights;
        for (const HeldBlocks& blocks : held)
            for (int i = 0; i < 2; i++) weights.push_back(blocks.coded(run + i).with_signed_levels());
        for (int t = 0; t < team_tokens_; t++) {
            const U32 start = place(t, slice_);
            const Four<U32> terms = staged_.load4(start + (terms_position + 2 * run));
            for (int i = 0; i < 2; i++) {
                const RoundedRun x = {staged_.load4(start + 4 * (run + i)), float_from_bits(terms[2 * i]),
                                      float_from_bits(terms[2 * i + 1])};
                for (int w = 0; w < weight_count_; w++) {
                    const Ref<F32> sum = sums_[t * weight_count_ + w];
                    sum = add_product(sum, weights[2 * w + i], x);
                }
            }
        }
    }

    // The slices' sums meet in the chunks' memory, with the squares as one more weight's.
    void write(U32 first_token, U32 first_row) const {
        std::vector<F32> squares;
        for (int t = 0; t < team_tokens_ && x_.has_norm(); t++) squares.push_back(squares_[t]);
        if (x_.has_norm()) team_reduce(Reduction::sum, Strips::rows, squares);
        const int fields = weight_count_ + x_.has_norm();
        barrier();
        for (int t = 0; t < team_tokens_; t++)
            for (int w = 0; w < fields; w++)
                staged_[place(t, slice_) + member_ + w * Strips::rows] =
                    bits_of(w < weight_count_ ? sums_[t * weight_count_ + w].get() : squares[t]);
        barrier();
        loop(slice_, min(tokens_ - first_token, team_tokens_), slices_, [&](U32 t) {
            const auto total = [&](int w) {
                const U32 first = place(t, 0) + member_ + w * Strips::rows;
                F32 sum = 0;
                for (int slice = 0; slice < slices_; slice++)
                    sum = sum + float_from_bits(staged_[first + slice * chunk_stride]);
                return sum;
            };
            const F32 factor = x_.has_norm() ? x_.norm_factor(total(weight_count_)) : 1;
            std::vector<F32> products;
            products.reserve(weight_count_);
            for (int w = 0; w < weight_count_; w++) products.push_back(total(w) * factor);
            const U32 token = first_token + t, row = first_row + member_;
            when(row < product_.rows(), [&] {
                product_.output()[Index(token) * product_.rows() + row] = product_.result(token, row, products);
            });
        });
    }

    const Job& job_;
    Strips strips_;
    int rounds_, slices_, team_tokens_;
    Launch launch_;
    FusedInput x_;
    FusedProduct product_;
    int weight_count_;
    Shared<U32> staged_;
    U32 slice_, member_, tokens_;
    Array<F32> sums_, squares_;
};

}  // namespace

FusedProduct::FusedProduct(Launch& launch, const Job& job, int output_index)
    : op_(*job.node.as<MatMul>()),
      rows_(job.node.outputs[output_index].type.width()),
      residual_(launch.optional_input<F32>(MatMul::residual)),
      output_(launch.bind<Output<F32>>({Argument::output, output_index})) {
    const int end = op_.activation ? MatMul::weight_count(job.node.inputs) : output_index + 1;
    for (int i = output_index; i < end; i++) {
        weights_.emplace_back(launch, job, MatMul::weight + i);
        biases_.push_back(launch.optional_input<F32>(MatMul::bias + i));
    }
}

F32 FusedProduct::result(U32 token, U32 row, std::vector<F32> products) const {
    for (size_t i = 0; i < products.size(); i++)
        if (biases_[i]) products[i] = products[i] + (*biases_[i])[row];
    const F32 value =
        op_.activation ? evaluate(formula_of(*op_.activation, products.size() == 2), products) : products[0];
    return residual_ ? value + (*residual_)[Index(token) * rows_ + row] : value;
}

FusedInput::FusedInput(Launch& launch, const Job& job) : op_(*job.node.as<MatMul>()), x_(launch, job, MatMul::x) {
    if (job.has(MatMul::norm_weight)) norm_weight_.emplace(launch, job, MatMul::norm_weight);
}

std::pair<Run, F32> FusedInput::load(U32 token, U32 column) const {
    Run values = x_.load(token, column);
    const Run factors = norm_weight_ ? norm_weight_->load(0, column) : Run();
    F32 squares = 0;
    for (int i = 0; i < run_length && has_norm(); i++) {
        squares = fma(values[i], values[i], squares);
        if (norm_weight_) values[i] = values[i] * factors[i];
    }
    return {values, squares};
}

PortableLaunch multiply_strips_in_integers(const Job& job, int output_index) {
    return IntegerKernel(job, output_index).record();
}

}  // namespace skiff::portable
