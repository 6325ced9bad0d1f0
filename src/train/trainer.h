// Trains a LoRA adapter, a step at a time.
#pragma once

#include "tensor/evaluator.h"
#include "train/adapted_model.h"

namespace skiff::train {

enum class Optimizer { adamw, sgd };

// All that the result depends on, besides the model, the examples and the device.
struct Settings {
    AdapterShape adapter;
    int64_t context_tokens = 512;
    int64_t batch = 4;  // examples in a step
    int64_t epochs = 1;
    int64_t most_steps = 0;  // 0 is no limit
    Optimizer optimizer = Optimizer::adamw;
    float learning_rate = 2e-4f;
    float weight_decay = 0;
    float gradient_limit = 1;  // of the norm of all gradients together; 0 is none
    int64_t seed = 0;
};

// What a checkpoint holds. Each list has a tensor for each factor; SGD leaves `squares` empty.
struct TrainingState {
    int64_t steps = 0;
    std::vector<Tensor> factors, means, squares;
};

struct StepReport {
    double loss;  // of a learned token, before the step
    float learning_rate;
    int64_t tokens;
};

// It refers to what it is given.
class Trainer {
public:
    Trainer(tensor::Evaluator& evaluator, const AdaptedModel& model, std::span<const Example> examples,
            const Settings& settings);

    int64_t steps_per_epoch() const;
    int64_t total_steps() const;
    // The rest of a run follows from it alone, so setting it resumes one.
    TrainingState state;

    // `go_on` is asked before each example. After an error the state is as it was.
    Result<StepReport> step(const std::function<Status()>& go_on);
    Result<double> mean_loss(std::span<const Example> examples, const std::function<Status()>& go_on);

private:
    std::vector<const Example*> next_batch() const;
    float learning_rate() const;
    Result<TrainingState> updated(std::vector<Tensor> gradients) const;

    tensor::Evaluator& evaluator_;
    const AdaptedModel& model_;
    std::span<const Example> examples_;
    const Settings& settings_;
};

}  // namespace skiff::train
