#include "cli/run/sampling_flags.h"

#include <limits>

namespace skiff::cli {
namespace {

// "15043+1", "15043-inf"
Result<LogitBias> parse_logit_bias(std::string_view text) {
    const size_t sign = text.find_first_of("+-", 1);
    if (sign == std::string_view::npos) return fail("'{}' is not a token and a signed bias, such as 15043+1", text);
    LogitBias entry;
    SKIFF_ASSIGN(entry.token, parse_integer(text.substr(0, sign), 0));
    SKIFF_ASSIGN(entry.bias, parse_number(text.substr(sign)));
    return entry;
}

}  // namespace

void declare_sampling(Flags& flags, SamplingParams& params) {
    flags.group("Sampling");
    flags.number("--temp, --temperature", "0 always takes the most likely token", params.temperature);
    flags.integer("--top-k", "Keep this many tokens; 0 keeps all", params.top_k, -1);
    flags.number("--top-p", "Keep tokens up to this total probability; 1 keeps all", params.top_p);
    flags.number("--min-p", "Keep tokens with this share of the best's probability", params.min_p);
    flags.integer("--repeat-last-n", "Tokens that the penalties look back on; -1 for all", params.repeat_last_n, -1);
    flags.number("--repeat-penalty", "Scales down the logits of recent tokens", params.repeat_penalty);
    flags.number("--presence-penalty", "Subtracted from the logits of recent tokens", params.presence_penalty);
    flags.number("--frequency-penalty", "Subtracted for each recent use", params.frequency_penalty);
    flags.value("-l, --logit-bias", "ID+X", "Add to a token's logit: 15043+1, or 15043-inf to ban it; repeatable",
                [&params](const std::string& text) -> Status {
                    SKIFF_ASSIGN(params.logit_bias.emplace_back(), parse_logit_bias(text));
                    return {};
                });
    flags.value("-s, --seed", "N", "Makes the draws repeatable (default: -1, a random seed)",
                [&params](const std::string& text) -> Status {
                    SKIFF_ASSIGN(const int64_t seed, parse_integer(text, -1, std::numeric_limits<int64_t>::max()));
                    params.seed = seed < 0 ? std::nullopt : std::optional<uint64_t>(seed);
                    return {};
                });
}

}  // namespace skiff::cli
