// Turns SpeculationOptions into drafters.
#include <algorithm>

#include "base/log.h"
#include "engine/speculation/draft_model.h"
#include "engine/speculation/prompt_lookup.h"
#include "engine/speculation/speculator.h"
#include "engine/vocabulary.h"

namespace skiff {
namespace {

// Lookup's guesses are free, and long only after a long match. A model takes a step for each.
constexpr int64_t default_lookup_tokens = 15, default_model_tokens = 3;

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
    sizes.draft_tokens = draft_tokens;
    sizes.device = options.device.value_or(sizes.device);
    sizes.key_format = options.key_format;
    sizes.value_format = options.value_format;
    return Context::load(*options.draft_file, sizes);
}

}  // namespace

Status Speculator::add_from_file(const SpeculationOptions& options, const Tokenizer& tokenizer,
                                 ContextOptions& target) {
    SKIFF_TRY(check_same_tokens(*options.draft_file, tokenizer));
    const int64_t length = draft_length(options.max_tokens, default_model_tokens);
    SKIFF_ASSIGN(std::unique_ptr<Context> context, load_draft_context(options, target, length));
    add(std::make_unique<DraftModel>(std::move(context), options.min_probability), length);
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
    if (options.draft_file) {
        const Status status = speculator.add_from_file(options, tokenizer, target);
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
