#include <chrono>
#include <cmath>
#include <filesystem>

#include "base/files.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/thread_pool.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_source.h"
#include "cli/placement_flags.h"
#include "cli/rewrite/output.h"
#include "engine/state_file.h"
#include "train/files.h"

namespace skiff::cli {
namespace {

class FinetuneCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.text("-f, --file", "FILE", "A text, or NAME.jsonl with a text or a chat on each line", data_path_);
        flags.text("-o, --output-file, --output", "FILE", "The adapter to write (default: adapter.gguf)", output_);
        flags.text("--val-file", "FILE", "Examples to measure the loss on, which are not learned", held_out_path_);
        flags.number("-val-split, --val-split", "Without that, the share at the file's end to keep for it",
                     held_out_share_);
        flags.integer("-c, --ctx-size", "The most tokens of an example", settings_.context_tokens, 4,
                      op::max_indexed_size);
        flags.integer("--save-every", "Steps between checkpoints, which lie beside the adapter", save_every_, 1);
        flags.toggle("--resume", "Go on from that checkpoint", resumes_);

        flags.group("Adapter");
        flags.integer("--rank", "Of each change to a matrix", settings_.adapter.rank, 1, 1024);
        flags.number("--alpha", "The changes are scaled by this over the rank", settings_.adapter.alpha);
        flags.value("--targets", "NAME,...", "The matrices to adapt, such as attn_q,attn_v (default: all of a block)",
                    [this](const std::string& text) {
                        const std::vector<std::string_view> names = split(text, ',');
                        settings_.adapter.targets.assign(names.begin(), names.end());
                        return Status();
                    });

        flags.group("Training");
        flags.integer("-epochs, --epochs", "Passes over the examples", settings_.epochs, 1);
        flags.integer("--steps", "The most steps; 0 is no limit", settings_.most_steps, 0);
        flags.integer("--batch", "Examples in a step", settings_.batch, 1);
        flags.value("-opt, --optimizer", "adamw|sgd", "(default: adamw)", [this](const std::string& text) -> Status {
            SKIFF_ASSIGN(const size_t index, parse_choice(text, {"adamw", "sgd"}));
            settings_.optimizer = static_cast<train::Optimizer>(index);
            return {};
        });
        flags.number("-lr, --learning-rate", "At its highest", settings_.learning_rate);
        flags.number("-wd, --weight-decay", "The share that a factor loses, times that rate", settings_.weight_decay);
        flags.number("--clip", "The limit of the gradient's norm; 0 is none", settings_.gradient_limit);
        flags.integer("-s, --seed", "Of the first factors and of the examples' order", settings_.seed, 0);

        flags.group("Device");
        flags.value("-dev, --device", "NAME", "One of 'skiff devices' (default: the fastest)",
                    parsing_into(device_, parse_devices));
        flags.integer("-t, --threads", "On the CPU; 0 picks by the cores", threads_, 0, ThreadPool::max_threads);
        source_.declare(flags);
        flags.set_footer("Ctrl-C saves a checkpoint. Give the result to any command with --lora.");
    }

    Status run() override {
        SKIFF_TRY(check_flags());
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_TRY(check_paths(file));
        SKIFF_ASSIGN(const auto model, train::AdaptedModel::create(file, settings_.adapter, settings_.context_tokens));
        SKIFF_TRY(read_data(file));
        SKIFF_ASSIGN(const auto evaluator, tensor::Evaluator::open(device_, {.threads = threads_}));
        SKIFF_ASSIGN(const uint64_t model_sum, fingerprint(file));
        const train::RunIdentity identity = {model_sum, train::fingerprint(examples_), settings_};
        train::Trainer trainer(*evaluator, model, examples_, settings_);
        SKIFF_TRY(model.loss(trainer.state.factors, examples_[0], 1));  // what cannot be trained shows here
        if (resumes_) {
            SKIFF_ASSIGN(trainer.state, train::read_checkpoint(checkpoint_path(), identity, model.factors()));
        }
        int64_t parameters = 0;
        for (const train::Factor& factor : model.factors()) parameters += arrays::count_of(factor.sizes);
        log_message(LogLevel::notice, "training {} parameters on {}: {} examples in {} steps, and {} held out",
                    format_parameters(parameters), evaluator->description(), examples_.size(), trainer.total_steps(),
                    held_out_.size());

        const DeferSignals deferred;
        const auto save = [&] {
            return train::write_checkpoint(checkpoint_path(), identity, model.factors(), trainer.state);
        };
        Status status = train_all(trainer, save);
        if (status) status = train::write_adapter(output_, file, settings_.adapter, model.factors(), trainer.state);
        if (!status && trainer.state.steps > 0) {
            SKIFF_TRY(save());
            log_message(LogLevel::notice, "{} has the state after step {}: go on with --resume",
                        printable(checkpoint_path()), trainer.state.steps);
        }
        SKIFF_TRY(status);
        std::error_code ignored;
        std::filesystem::remove(checkpoint_path(), ignored);
        log_message(LogLevel::notice, "wrote {}", printable(output_));
        return {};
    }

private:
    std::string checkpoint_path() const { return output_ + ".checkpoint"; }

    Status check_flags() const {
        if (data_path_.empty()) return fail("no examples were given: use -f FILE");
        if (!(held_out_share_ >= 0 && held_out_share_ < 1)) return fail("--val-split must be at least 0 and below 1");
        for (const auto& [flag, value] :
             {std::pair{"--learning-rate", settings_.learning_rate}, {"--alpha", settings_.adapter.alpha}})
            if (!std::isfinite(value) || value <= 0) return fail("{} must be above 0", flag);
        for (const auto& [flag, value] :
             {std::pair{"--weight-decay", settings_.weight_decay}, {"--clip", settings_.gradient_limit}})
            if (!std::isfinite(value) || value < 0) return fail("{} must be 0 or more", flag);
        return {};
    }

    // A wrong one shows now, and not after the work.
    Status check_paths(const ModelFile& file) const {
        std::vector<std::string> inputs = files_of(file, source_.path);
        inputs.insert(inputs.end(), {data_path_, held_out_path_});
        SKIFF_TRY(check_not_an_input(output_, inputs));
        SKIFF_TRY(AtomicFile::create(output_));
        std::error_code ignored;
        if (!resumes_ && std::filesystem::exists(checkpoint_path(), ignored))
            return fail("{} is from an earlier run: go on with --resume, or remove it", checkpoint_path());
        return {};
    }

    Status read_data(const ModelFile& file) {
        SKIFF_ASSIGN(examples_, train::read_examples(data_path_, file, settings_.context_tokens));
        if (!held_out_path_.empty()) {
            SKIFF_ASSIGN(held_out_, train::read_examples(held_out_path_, file, settings_.context_tokens));
            return {};
        }
        const auto count =
            std::min<int64_t>(std::llround(examples_.size() * held_out_share_), std::ssize(examples_) - 1);
        held_out_.assign(examples_.end() - count, examples_.end());
        examples_.resize(examples_.size() - count);
        return {};
    }

    Status report_held_out(train::Trainer& trainer) const {
        if (held_out_.empty()) return {};
        SKIFF_ASSIGN(const double loss, trainer.mean_loss(held_out_, check_signals));
        return print(fmt::format("held-out loss after {} steps: {:.4f}\n", trainer.state.steps, loss));
    }

    Status train_all(train::Trainer& trainer, const std::function<Status()>& save) const {
        SKIFF_TRY(report_held_out(trainer));
        const int64_t first = trainer.state.steps, total = trainer.total_steps();
        std::chrono::duration<double> spent(0);
        while (trainer.state.steps < total) {
            const auto start = std::chrono::steady_clock::now();
            SKIFF_ASSIGN(const train::StepReport report, trainer.step(check_signals));
            const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
            const int64_t done = trainer.state.steps;
            const int64_t left = std::llround((spent += took).count() / (done - first) * (total - done));
            SKIFF_TRY(print(fmt::format("step {}/{}: loss {:.4f}, rate {:.2e}, {:.0f} tokens/s, {}:{:02} left\n", done,
                                        total, report.loss, report.learning_rate, report.tokens / took.count(),
                                        left / 60, left % 60)));
            if (done % save_every_ == 0 && done < total) SKIFF_TRY(save());
            if (done % trainer.steps_per_epoch() == 0 || done == total) SKIFF_TRY(report_held_out(trainer));
        }
        return {};
    }

    ModelSource source_;
    train::Settings settings_;
    std::string data_path_, held_out_path_, output_ = "adapter.gguf", device_;
    float held_out_share_ = 0.05f;
    int64_t save_every_ = 50;
    int threads_ = 0;
    bool resumes_ = false;
    std::vector<train::Example> examples_, held_out_;
};

}  // namespace

std::unique_ptr<Command> make_finetune_command() { return std::make_unique<FinetuneCommand>(); }

}  // namespace skiff::cli
