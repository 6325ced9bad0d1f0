#include "cli/speculation_flags.h"

#include "base/strings.h"
#include "device/registry.h"

namespace skiff::cli {
namespace {

constexpr int64_t max_lookup_match = 1024;

Flag::Setter counting_into(std::optional<int64_t>& target) {
    return [&target](const std::string& text) -> Status {
        SKIFF_ASSIGN(target, parse_integer(text, 0));
        return {};
    };
}

}  // namespace

Status SpeculationFlags::add_types(std::string_view list) {
    // The first are in the order of Kind. One lookup serves for all of llama.cpp's kinds.
    const std::vector<std::string_view> types = {"draft-simple", "draft-mtp",   "draft-dflash",
                                                 "ngram-simple", "ngram-map-k", "ngram-map-k4v",
                                                 "ngram-mod",    "ngram-cache", "none"};
    for (const std::string_view word : split(list, ',')) {
        SKIFF_ASSIGN(const size_t index, parse_choice(word, types));
        if (types[index].starts_with("ngram")) options_.lookup = true;
        if (!types[index].starts_with("draft")) continue;
        const auto kind = static_cast<SpeculationOptions::Kind>(index);
        if (options_.kind.value_or(kind) != kind) return fail("only one draft- type can be used at a time");
        options_.kind = kind;
    }
    return {};
}

void SpeculationFlags::declare(Flags& flags) {
    flags.group("Speculative decoding");
    flags.value("--spec-type", "LIST",
                "ngram-simple looks guesses up in the text so far; draft-mtp asks the model's own head",
                [this](const std::string& text) { return add_types(text); });
    flags.text("-md, --model-draft, --spec-draft-model", "PATH",
               "A smaller model with the same tokens, a prediction head or a DFlash drafter", draft_path_);
    flags.text("-hfd, -hfrd, --hf-repo-draft, --spec-draft-hf", "REPO[:QUANT]", "Download it from Hugging Face",
               draft_repository_);
    flags.value("--draft, --draft-max, --spec-draft-n-max", "N", "The most guesses in a step (default: by the drafter)",
                counting_into(options_.max_tokens));
    flags.integer("--draft-min, --spec-draft-n-min", "Drop a draft with fewer guesses", options_.min_tokens, 0,
                  max_draft_tokens);
    flags.number("--draft-p-min, --spec-draft-p-min", "End a model's draft before a less likely guess",
                 options_.min_probability);
    flags.integer("--spec-ngram-simple-size-n", "The fewest tokens that a lookup must match", options_.lookup_match, 1,
                  max_lookup_match);
    flags.value("--spec-ngram-simple-size-m", "N", "The most guesses from a lookup (default: 15)",
                counting_into(options_.lookup_max_tokens));
    flags.value("-devd, --device-draft, --spec-draft-device", "NAME", "The draft model's device (default: the model's)",
                [this](const std::string& text) -> Status {
                    SKIFF_ASSIGN(options_.device, parse_devices(text));
                    if (options_.device->find(',') != std::string::npos) return fail("a draft model takes one device");
                    return {};
                });
    flags.value("-ngld, --gpu-layers-draft, --n-gpu-layers-draft, --spec-draft-ngl", "N",
                "0 puts the draft model on the CPU", [this](const std::string& text) -> Status {
                    SKIFF_ASSIGN(const int64_t layers, parse_gpu_layers(text));
                    if (layers == 0) options_.device = cpu_backend_name;
                    return {};
                });
    flags.value("-ctkd, --cache-type-k-draft, --spec-draft-type-k", "TYPE", "-ctk for the draft model",
                parsing_into(options_.key_format, parse_cache_format));
    flags.value("-ctvd, --cache-type-v-draft, --spec-draft-type-v", "TYPE", "-ctv for the draft model",
                parsing_into(options_.value_format, parse_cache_format));
}

Result<Speculator> SpeculationFlags::load(const ModelSource& source, const Tokenizer& tokenizer,
                                          ContextFlags& context) const {
    SpeculationOptions options = options_;
    if (!draft_path_.empty() && !draft_repository_.empty())
        return fail("-md and -hfd both name a draft model: give only one");
    const ModelSource draft = {draft_path_, draft_repository_, "", source.token, source.offline};
    if (!draft.name().empty()) {
        SKIFF_ASSIGN(ModelFile draft_file, draft.open());
        options.draft_file = std::make_shared<ModelFile>(std::move(draft_file));
    }
    SKIFF_ASSIGN(context.options, context.resolve());
    return Speculator::load(options, tokenizer, context.options);
}

}  // namespace skiff::cli
