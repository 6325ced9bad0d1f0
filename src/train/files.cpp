#include "train/files.h"

#include <fmt/ranges.h>

#include "base/crc64.h"
#include "base/strings.h"
#include "formats/file_order.h"
#include "gguf/writer.h"
#include "tensor/files.h"

namespace skiff::train {
namespace {

constexpr uint32_t checkpoint_version = 1;
constexpr std::string_view version_key = "skiff.checkpoint.version", steps_key = "skiff.checkpoint.steps",
                           checksum_key = "skiff.checkpoint.checksum";

struct Term {
    std::string_view key, flag;
    std::string value;
};

std::vector<Term> terms_of(const RunIdentity& run) {
    const Settings& settings = run.settings;
    const auto text = [](const auto& value) { return fmt::format("{}", value); };
    return {{"model", "model", fmt::format("{:016x}", run.model)},
            {"context", "-c", text(settings.context_tokens)},
            {"examples", "set of examples", fmt::format("{:016x}", run.examples)},
            {"rank", "--rank", text(settings.adapter.rank)},
            {"alpha", "--alpha", text(settings.adapter.alpha)},
            {"targets", "--targets", fmt::format("{}", fmt::join(settings.adapter.targets, ","))},
            {"batch", "--batch", text(settings.batch)},
            {"epochs", "--epochs", text(settings.epochs)},
            {"most_steps", "--steps", text(settings.most_steps)},
            {"optimizer", "--optimizer", settings.optimizer == Optimizer::adamw ? "adamw" : "sgd"},
            {"learning_rate", "--learning-rate", text(settings.learning_rate)},
            {"weight_decay", "--weight-decay", text(settings.weight_decay)},
            {"gradient_limit", "--clip", text(settings.gradient_limit)},
            {"seed", "--seed", text(settings.seed)}};
}

std::string key_of(const Term& term) { return fmt::format("skiff.checkpoint.run.{}", term.key); }

// With the endings of their tensors' names.
template <class State>
auto lists_of(State& state, Optimizer optimizer) {
    std::vector lists = {std::pair{&state.factors, ""}, std::pair{&state.means, ".m"}};
    if (optimizer == Optimizer::adamw) lists.emplace_back(&state.squares, ".v");
    return lists;
}

Result<std::string> checksum_of(const TrainingState& state, Optimizer optimizer) {
    uint64_t sum = state.steps;
    for (const auto& [list, ending] : lists_of(state, optimizer)) {
        for (const Tensor& tensor : *list) {
            SKIFF_ASSIGN(const SharedBytes held, tensor.read());
            SKIFF_ASSIGN(const SharedBytes stored, with_file_order_swapped(Format::f32, held));
            sum = crc64(stored.bytes, sum);
        }
    }
    return fmt::format("{:016x}", sum);
}

Result<TrainingState> state_in(const ModelFile& file, const RunIdentity& run, std::span<const Factor> factors) {
    const Metadata& metadata = file.metadata();
    if (!metadata.contains(version_key)) return fail("it is not a checkpoint of skiff finetune");
    SKIFF_ASSIGN(const int64_t version, metadata.get_int(version_key));
    if (version != checkpoint_version)
        return fail("it is a checkpoint of version {}, and this Skiff reads version {}", version, checkpoint_version);
    for (const Term& term : terms_of(run)) {
        SKIFF_ASSIGN(const std::string saved, metadata.get_string(key_of(term)));
        if (saved != term.value)
            return fail("it was made with another {}: '{}', not '{}'", term.flag, printable(saved), term.value);
    }
    TrainingState state;
    SKIFF_ASSIGN(state.steps, metadata.get_int(steps_key));
    for (const auto& [list, ending] : lists_of(state, run.settings.optimizer)) {
        for (const Factor& factor : factors) {
            const StoredTensor* stored = file.find(factor.name + ending);
            if (!stored || stored->format != Format::f32 || stored->shape != factor.sizes)
                return fail("it is damaged: {}{} is missing or of another shape", factor.name, ending);
            SKIFF_ASSIGN(list->emplace_back(), tensor::from_stored(*stored));
        }
    }
    SKIFF_ASSIGN(const std::string saved, metadata.get_string(checksum_key));
    SKIFF_ASSIGN(const std::string found, checksum_of(state, run.settings.optimizer));
    if (saved != found || state.steps < 0) return fail("it is damaged: its checksum is wrong");
    return state;
}

}  // namespace

Status write_adapter(const std::string& path, const ModelFile& model, const AdapterShape& shape,
                     std::span<const Factor> factors, const TrainingState& state) {
    SKIFF_ASSIGN(const std::string family, model.metadata().get_string("general.architecture"));
    Metadata metadata;
    metadata.set("general.architecture", family);
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", shape.alpha);
    std::vector<StoredTensor> tensors;
    tensors.reserve(factors.size());
    for (size_t i = 0; i < factors.size(); i++) tensors.push_back(tensor::as_stored(factors[i].name, state.factors[i]));
    SKIFF_TRY(write_gguf(path, metadata, tensors));
    return {};
}

Status write_checkpoint(const std::string& path, const RunIdentity& run, std::span<const Factor> factors,
                        const TrainingState& state) {
    Metadata metadata;
    metadata.set("general.type", "checkpoint");
    metadata.set(version_key, checkpoint_version);
    metadata.set(steps_key, state.steps);
    SKIFF_ASSIGN(const std::string checksum, checksum_of(state, run.settings.optimizer));
    metadata.set(checksum_key, checksum);
    for (const Term& term : terms_of(run)) metadata.set(key_of(term), term.value);
    std::vector<StoredTensor> tensors;
    for (const auto& [list, ending] : lists_of(state, run.settings.optimizer))
        for (size_t i = 0; i < factors.size(); i++)
            tensors.push_back(tensor::as_stored(factors[i].name + ending, (*list)[i]));
    SKIFF_TRY(write_gguf(path, metadata, tensors));
    return {};
}

Result<TrainingState> read_checkpoint(const std::string& path, const RunIdentity& run,
                                      std::span<const Factor> factors) {
    SKIFF_ASSIGN(const ModelFile file, ModelFile::open_gguf(path));
    Result<TrainingState> state = state_in(file, run, factors);
    if (!state) return state.error().within(path);
    return state;
}

}  // namespace skiff::train
