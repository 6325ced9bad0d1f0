// Turns SpeculationOptions into drafters.
#include <algorithm>

#include "base/log.h"
#include "engine/deployment.h"
#include "engine/speculation/attached_drafters.h"
#include "engine/speculation/draft_model.h"
#include "engine/speculation/prompt_lookup.h"
#include "engine/speculation/speculator.h"
#include "engine/vocabulary.h"
#include "models/families.h"

namespace skiff {
namespace {

using Kind = SpeculationOptions::Kind;

// Lookup's guesses are free, and long only after a long match. A model takes a step for each.
constexpr int64_t default_lookup_tokens = 15, default_model_tokens = 3;
constexpr int64_t usual_block_size = 16;

int64_t draft_length(std::optional<int64_t> chosen, int64_t fallback, int64_t most = max_draft_tokens) {
    most = std::min(most, max_draft_tokens);
    if (chosen > most) log_message(LogLevel::warning, "a draft has at most {} tokens, not {}", most, *chosen);
    return std::min(chosen.value_or(fallback), most);
}

// Relatives of one model often differ in a few special tokens, which only costs some guesses.
Status check_same_tokens(const ModelFile& draft_file, const Tokenizer& tokenizer) {
    SKIFF_ASSIGN(const Tokenizer own, load_tokenizer(draft_file));
    const int32_t common = std::min(own.size(), tokenizer.size());
    int32_t different = 0;
    for (Token token = 0; token < common; token++)
        different += own.bytes(token, ControlTokens::shown) != tokenizer.bytes(token, ControlTokens::shown);
    if (different <= common / 100) return {};
    return fail("its vocabulary is not the model's: {} of the first {} tokens differ", different, common);
}

Result<std::unique_ptr<Context>> load_draft_context(const SpeculationOptions& options, ContextOptions sizes,
                                                    int64_t draft_tokens) {
    const Metadata& metadata = options.draft_file->metadata();
    SKIFF_ASSIGN(const std::string family, metadata.get_string("general.architecture"));
    SKIFF_ASSIGN(const int64_t trained_context, metadata.get_int(family + ".context_length", 0));
    if (sizes.context_tokens > trained_context) sizes.context_tokens = 0;
    sizes.cache_tokens = 0;
    sizes.adapters.clear();
    sizes.draft_tokens = draft_tokens;
    // It is small, and lies whole on one device: by default the one that has the model's last layers.
    const bool on_cpu = sizes.placement.gpu_layers == 0;
    const std::vector<std::string> listed = listed_devices(sizes.device);
    const std::string& beside_model = sizes.placement.split_mode == SplitMode::none ? listed.front() : listed.back();
    sizes.device = options.device.value_or(on_cpu ? std::string(cpu_backend_name) : beside_model);
    sizes.placement = {};
    sizes.key_format = options.key_format;
    sizes.value_format = options.value_format;
    return Context::load(*options.draft_file, sizes);
}

Result<Kind> choose_kind(const SpeculationOptions& options) {
    if (!options.draft_file) {
        if (options.kind == Kind::head) return Kind::head;
        return fail("none is given: use -md PATH");
    }
    const Metadata& metadata = options.draft_file->metadata();
    SKIFF_ASSIGN(const std::string family, metadata.get_string("general.architecture"));
    const bool only_head =
        metadata.contains(family + ".nextn_predict_layers") && !options.draft_file->find("blk.0.attn_norm.weight");
    const Kind own = family == dflash_family ? Kind::block : only_head ? Kind::head : Kind::model;
    // A whole model may lend its head.
    if (!options.kind || options.kind == own || (options.kind == Kind::head && own == Kind::model))
        return options.kind.value_or(own);
    return fail("it is {}, which does not suit --spec-type", own == Kind::block  ? "a DFlash drafter"
                                                             : own == Kind::head ? "a prediction head"
                                                                                 : "a whole model");
}

}  // namespace

Status Speculator::add_block_drafter(const SpeculationOptions& options) {
    const Metadata& metadata = options.draft_file->metadata();
    SKIFF_ASSIGN(const int64_t block, metadata.get_int("dflash.block_size", usual_block_size));
    SKIFF_ASSIGN(const int64_t mask, metadata.get_int("tokenizer.ggml.mask_token_id"));
    if (block < 2) return fail("dflash.block_size is {}, which leaves no room for a guess", block);
    add(std::make_unique<BlockDrafter>(static_cast<Token>(mask), options.min_probability),
        draft_length(options.max_tokens, block - 1, block - 1));
    return {};
}

Status Speculator::add_trained(const SpeculationOptions& options, const Tokenizer& tokenizer, ContextOptions& target) {
    SKIFF_ASSIGN(const Kind kind, choose_kind(options));
    if (options.draft_file) SKIFF_TRY(check_same_tokens(*options.draft_file, tokenizer));
    if (options.max_tokens == 0) return {};
    if (kind == Kind::model) {
        const int64_t length = draft_length(options.max_tokens, default_model_tokens);
        SKIFF_ASSIGN(std::unique_ptr<Context> context, load_draft_context(options, target, length));
        add(std::make_unique<DraftModel>(std::move(context), options.min_probability), length);
        return {};
    }
    if (options.device || options.key_format != Format::f16 || options.value_format != Format::f16)
        log_message(LogLevel::warning,
                    "this drafter shares the model's device and cache types, and takes none of its own");
    target.attached_file = options.draft_file;
    if (kind == Kind::block) return add_block_drafter(options);
    target.task.prediction_head = true;
    add(std::make_unique<HeadDrafter>(options.min_probability), draft_length(options.max_tokens, default_model_tokens));
    return {};
}

Result<Speculator> Speculator::load(const SpeculationOptions& options, const Tokenizer& tokenizer,
                                    ContextOptions& target) {
    if (!(options.min_probability >= 0 && options.min_probability <= 1))
        return fail("a guess's least probability must be from 0 to 1, not {}", options.min_probability);
    if (options.lookup_match < 1) return fail("a lookup must match at least one token");
    Speculator speculator;
    speculator.min_tokens_ = std::max<int64_t>(options.min_tokens, 1);
    if (options.lookup) {
        const auto chosen = options.lookup_max_tokens ? options.lookup_max_tokens : options.max_tokens;
        speculator.add(std::make_unique<PromptLookup>(options.lookup_match),
                       draft_length(chosen, default_lookup_tokens));
    }
    if (options.draft_file || options.kind) {
        const Status status = speculator.add_trained(options, tokenizer, target);
        if (!status) return status.error().within("the draft model");
    }
    for (const Entry& entry : speculator.drafters_) {
        if (entry.max_tokens < options.min_tokens)
            return fail("a draft cannot have at least {} tokens and at most {}", options.min_tokens, entry.max_tokens);
        target.draft_tokens = std::max(target.draft_tokens, entry.max_tokens);
    }
    return speculator;
}

}  // namespace skiff
