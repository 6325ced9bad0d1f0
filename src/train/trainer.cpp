#include "train/trainer.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "base/numeric.h"
#include "tensor/ops.h"

namespace skiff::train {
namespace {

using arrays::Array;
using arrays::in0;
using arrays::in1;

constexpr double sgd_momentum = 0.9;
constexpr int64_t warm_up_share = 20;  // a twentieth of the steps

Tensor scalar(float value) { return Tensor::of({}, std::vector{value}); }

Result<float> value_of(const Tensor& tensor) {
    SKIFF_ASSIGN(const SharedBytes held, tensor.read());
    return load_unaligned<float>(held.bytes.data());
}

// Scaled so that their joint norm is within the limit. That norm follows them.
Result<std::vector<Tensor>> limited(std::vector<Tensor> gradients, float limit) {
    const auto trace = [limit](tensor::Tracer& /*tracer*/, std::span<const Array> in) -> Result<std::vector<Array>> {
        std::vector<Array> squares, results(in.begin(), in.end());
        for (const Array& gradient : in) squares.push_back(gradient.map(in0 * in0).sum({0, 1}));
        const Array norm = concat(squares, 0).sum({0}).map(sqrt(in0));
        for (Array& gradient : results)
            if (limit > 0) gradient = arrays::map(in0 * (limit / max(in1, limit)), {gradient, norm});
        results.push_back(norm);
        return results;
    };
    return Tensor::computed(fmt::format("limited to {}", limit), std::move(gradients), trace);
}

}  // namespace

// The second factor starts as zeros, and with it the change. The numbers are the same on every machine, which those of
// <random>'s distributions are not.
Trainer::Trainer(tensor::Evaluator& evaluator, const AdaptedModel& model, std::span<const Example> examples,
                 const Settings& settings)
    : evaluator_(evaluator), model_(model), examples_(examples), settings_(settings) {
    std::mt19937_64 random(settings.seed);
    for (const Factor& factor : model.factors()) {
        std::vector<float> values(arrays::count_of(factor.sizes));
        state.means.push_back(Tensor::of(factor.sizes, values));
        if (settings.optimizer == Optimizer::adamw) state.squares.push_back(Tensor::of(factor.sizes, values));
        const float bound = 1 / std::sqrt(static_cast<float>(factor.sizes[1]));
        if (state.factors.size() % 2 == 0)
            for (float& value : values) value = bound * (static_cast<float>(random() >> 40) * 0x1p-23f - 1);
        state.factors.push_back(Tensor::of(factor.sizes, std::move(values)));
    }
}

int64_t Trainer::steps_per_epoch() const { return ceil_div(std::ssize(examples_), settings_.batch); }

int64_t Trainer::total_steps() const {
    const int64_t all = steps_per_epoch() * settings_.epochs;
    return settings_.most_steps > 0 ? std::min(all, settings_.most_steps) : all;
}

std::vector<const Example*> Trainer::next_batch() const {
    std::mt19937_64 random(settings_.seed + 1 + state.steps / steps_per_epoch());
    const int64_t count = std::ssize(examples_), first = state.steps % steps_per_epoch() * settings_.batch;
    std::vector<const Example*> order(count);
    std::iota(order.begin(), order.end(), examples_.data());
    for (int64_t i = count - 1; i > 0; i--) std::swap(order[i], order[random() % (i + 1)]);
    return {order.begin() + first, order.begin() + std::min(count, first + settings_.batch)};
}

// It rises in a line, and then falls as half a cosine.
float Trainer::learning_rate() const {
    const int64_t rising = total_steps() / warm_up_share;
    const double share = state.steps < rising
                             ? (state.steps + 1.0) / (rising + 1)
                             : (1 + std::cos(std::numbers::pi * (state.steps - rising) / (total_steps() - rising))) / 2;
    return static_cast<float>(settings_.learning_rate * share);
}

Result<TrainingState> Trainer::updated(std::vector<Tensor> gradients) const {
    SKIFF_ASSIGN(gradients, limited(std::move(gradients), settings_.gradient_limit));
    const bool is_adamw = settings_.optimizer == Optimizer::adamw;
    const Tensor rate = scalar(learning_rate()), step = scalar(static_cast<float>(state.steps + 1));
    tensor::Attributes attributes = {{"weight_decay", std::vector<double>{settings_.weight_decay}}};
    if (!is_adamw) attributes["momentum"] = std::vector{sgd_momentum};
    std::vector<Tensor> due;
    for (size_t i = 0; i < state.factors.size(); i++) {
        const Tensor &factor = state.factors[i], &mean = state.means[i];
        SKIFF_ASSIGN(const std::vector<Tensor> next,
                     is_adamw ? tensor::apply("adamw_step", {factor, gradients[i], mean, state.squares[i], rate, step},
                                              attributes)
                              : tensor::apply("sgd_step", {factor, gradients[i], rate, mean}, attributes));
        due.insert(due.end(), next.begin(), next.end());
    }
    due.push_back(gradients.back());
    SKIFF_ASSIGN(const std::vector<Tensor> results, evaluator_.evaluate(due));
    SKIFF_ASSIGN(const float norm, value_of(results.back()));
    if (!std::isfinite(norm))
        return fail("the gradient of step {} is not finite: try a lower learning rate", state.steps + 1);

    TrainingState next = {state.steps + 1};
    for (auto result = results.begin(); result + 1 != results.end();) {
        next.factors.push_back(*result++);
        next.means.push_back(*result++);
        if (is_adamw) next.squares.push_back(*result++);
    }
    return next;
}

Result<StepReport> Trainer::step(const std::function<Status()>& go_on) {
    const std::vector<const Example*> batch = next_batch();
    StepReport report = {0, learning_rate(), 0};
    int64_t learned = 0;
    for (const Example* example : batch) {
        learned += example->learned_tokens();
        report.tokens += std::ssize(example->tokens) - 1;
    }
    std::vector<Tensor> totals;
    for (const Example* example : batch) {
        SKIFF_TRY(go_on());
        SKIFF_ASSIGN(const Tensor loss, model_.loss(state.factors, *example, 1 / static_cast<float>(learned)));
        SKIFF_ASSIGN(std::vector<Tensor> results, tensor::gradients(loss, state.factors));
        results.push_back(loss);
        SKIFF_ASSIGN(results, evaluator_.evaluate(results));
        SKIFF_ASSIGN(const float share, value_of(results.back()));
        report.loss += share;
        results.pop_back();
        for (size_t i = 0; i < totals.size(); i++) {
            SKIFF_ASSIGN(const std::vector<Tensor> sum, tensor::apply("add", {totals[i], results[i]}));
            results[i] = sum[0];
        }
        SKIFF_ASSIGN(totals, evaluator_.evaluate(results));
    }
    SKIFF_ASSIGN(state, updated(std::move(totals)));
    return report;
}

Result<double> Trainer::mean_loss(std::span<const Example> examples, const std::function<Status()>& go_on) {
    double total = 0;
    int64_t learned = 0;
    for (const Example& example : examples) {
        SKIFF_TRY(go_on());
        SKIFF_ASSIGN(const Tensor loss, model_.loss(state.factors, example, 1));
        SKIFF_ASSIGN(const std::vector<Tensor> results, evaluator_.evaluate({&loss, 1}));
        SKIFF_ASSIGN(const float sum, value_of(results[0]));
        total += sum;
        learned += example.learned_tokens();
    }
    return total / static_cast<double>(learned);
}

}  // namespace skiff::train
