#include "engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>

namespace skiff {
namespace {

using op::Shortlist;

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr int32_t max_vocabulary_size = 1 << 23;
constexpr int32_t max_repeat_window = 1 << 24;
constexpr int weight_bits = 40;  // the weights of the largest vocabulary still sum within 64 bits
constexpr uint64_t full_weight = uint64_t{1} << weight_bits;

// e^exponent in fixed point, for an exponent up to 0. C libraries differ in the last bits of exp(), and sums of floats
// depend on their order; integers do neither.
uint64_t weight_of(double exponent) {
    constexpr double log2_e = 1.4426950408889634;
    constexpr uint64_t ln_2 = 2977044472;  // these have 32 bits of fraction
    constexpr uint64_t one = uint64_t{1} << 32;
    const double halvings = -exponent * log2_e;
    if (halvings >= weight_bits) return 0;
    const auto fixed = static_cast<uint64_t>(halvings * static_cast<double>(one));
    const uint64_t rest = (fixed % one) * ln_2 >> 32;
    uint64_t series = one;  // Taylor's for e^-rest, in Horner's form
#pragma GCC unroll 9
    for (uint64_t term = 9; term > 0; --term) series = one - (series * rest >> 32) / term;
    return series << (weight_bits - 32) >> (fixed / one);
}

uint64_t share_of(uint64_t weight, double share) { return static_cast<uint64_t>(static_cast<double>(weight) * share); }

// SplitMix64.
uint64_t next_random(uint64_t& state) {
    uint64_t bits = state += 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
}

uint64_t random_below(uint64_t limit, uint64_t& state) {
    const uint64_t mask = std::bit_ceil(limit) - 1;
    while (true) {
        if (const uint64_t value = next_random(state) & mask; value < limit) return value;
    }
}

uint64_t random_seed() {
    std::random_device source;
    return uint64_t{source()} << 32 | source();
}

constexpr Token scan_block = TokenMask::word_tokens;

// Whether a block holds a larger logit or NaN. It has no branch, so that it is vectorized.
bool any_above(const float* block, float threshold) {
    int32_t at_most = 0;
    for (Token i = 0; i < scan_block; ++i) at_most += block[i] <= threshold;
    return at_most != scan_block;
}

}  // namespace

Status SamplingParams::validate() const {
    if (!std::isfinite(temperature)) return fail("the temperature must be a finite number, not {}", temperature);
    if (!(top_p >= 0 && top_p <= 1)) return fail("top-p must be from 0 to 1, not {}", top_p);
    if (!(min_p >= 0 && min_p <= 1)) return fail("min-p must be from 0 to 1, not {}", min_p);
    if (repeat_last_n < -1 || repeat_last_n > max_repeat_window) {
        return fail("repeat-last-n must be from -1 to {}, not {}", max_repeat_window, repeat_last_n);
    }
    if (!std::isfinite(repeat_penalty) || repeat_penalty <= 0) {
        return fail("the repeat penalty must be a finite number above 0, not {}", repeat_penalty);
    }
    if (!std::isfinite(frequency_penalty)) return fail("the frequency penalty must be a finite number");
    if (!std::isfinite(presence_penalty)) return fail("the presence penalty must be a finite number");
    for (const auto& [token, bias] : logit_bias) {
        if (!(bias < infinity)) return fail("the logit bias of token {} must be finite or -inf, not {}", token, bias);
    }
    return {};
}

bool Sampler::Candidate::operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
}

Result<Sampler> Sampler::create(const SamplingParams& params, int32_t vocabulary_size) {
    SKIFF_TRY(params.validate());
    if (vocabulary_size < 1 || vocabulary_size > max_vocabulary_size) {
        return fail("cannot sample from a vocabulary of {} tokens", vocabulary_size);
    }
    for (const LogitBias& entry : params.logit_bias) {
        if (entry.token < 0 || entry.token >= vocabulary_size) {
            return fail("a logit bias names token {}, outside the vocabulary of {}", entry.token, vocabulary_size);
        }
    }
    return Sampler(params, vocabulary_size);
}

Sampler::Sampler(const SamplingParams& params, int32_t vocabulary_size)
    : params_(params),
      vocabulary_size_(vocabulary_size),
      top_k_(params.top_k > 0 ? std::min(params.top_k, vocabulary_size) : vocabulary_size),
      penalizes_(params.repeat_last_n != 0 &&
                 (params.repeat_penalty != 1 || params.frequency_penalty != 0 || params.presence_penalty != 0)),
      random_state_(params.seed ? *params.seed : random_seed()) {
    if (params.temperature <= 0) top_k_ = 1;
    candidates_.reserve(std::max<size_t>(std::min<size_t>(2 * top_k_, vocabulary_size),
                                         Shortlist::segments(vocabulary_size) * Shortlist::kept));

    const int32_t window = penalizes_ ? params.repeat_last_n : 0;
    recent_.reserve(std::max(window, 0));
    adjustments_.reserve(params.logit_bias.size() + (window < 0 ? vocabulary_size : std::min(window, vocabulary_size)));
    for (const auto& [token, bias] : params.logit_bias) {
        // A sum of +infinity would turn a later ban into NaN.
        float& sum = adjustment_for(token)->bias;
        sum = std::min(sum + bias, std::numeric_limits<float>::max());
    }
}

std::vector<Sampler::Adjustment>::iterator Sampler::adjustment_for(Token token) {
    const auto place = std::partition_point(adjustments_.begin(), adjustments_.end(),
                                            [token](const Adjustment& entry) { return entry.token < token; });
    return place != adjustments_.end() && place->token == token ? place : adjustments_.insert(place, {token});
}

void Sampler::accept(Token token) {
    SKIFF_ASSERT(token >= 0 && token < vocabulary_size_);
    if (!penalizes_) return;
    if (std::cmp_equal(recent_.size(), params_.repeat_last_n)) {
        const auto leaving = adjustment_for(std::exchange(recent_[oldest_], token));
        if (--leaving->occurrences == 0 && leaving->bias == 0) adjustments_.erase(leaving);
        oldest_ = (oldest_ + 1) % recent_.size();
    } else if (params_.repeat_last_n > 0) {
        recent_.push_back(token);
    }
    ++adjustment_for(token)->occurrences;
}

float Sampler::adjusted(float logit, const Adjustment& adjustment) const {
    if (!std::isfinite(logit)) return logit;
    if (adjustment.bias == -infinity) return -infinity;
    double value = double{logit} + adjustment.bias;
    if (adjustment.occurrences > 0) {
        // Explicit fused operations round alike whether or not the compiler would have fused them.
        const double factor = value > 0 ? 1.0 / params_.repeat_penalty : params_.repeat_penalty;
        const double penalty = std::fma(adjustment.occurrences, params_.frequency_penalty, params_.presence_penalty);
        value = std::fma(value, factor, -penalty);
    }
    constexpr double largest = std::numeric_limits<float>::max();
    return static_cast<float>(std::clamp(value, -largest, largest));
}

Result<Token> Sampler::sample(std::span<const float> logits, std::optional<TokenMask> mask) {
    mask_ = mask;
    SKIFF_ASSERT(std::cmp_equal(logits.size(), vocabulary_size_));
    if (!collect_top_k(logits)) return fail("the model produced logits that are not finite");
    if (candidates_.empty() && mask) return fail("no token can be sampled: the grammar allows none that is not banned");
    if (candidates_.empty()) return fail("no token can be sampled: all are banned");
    return choose();
}

std::optional<Token> Sampler::sample_shortlist(std::span<const Shortlist::Entry> shortlist,
                                               std::optional<TokenMask> mask) {
    mask_ = mask;
    SKIFF_ASSERT(std::ssize(shortlist) == Shortlist::segments(vocabulary_size_) * Shortlist::kept);
    if (std::cmp_equal(top_k_, vocabulary_size_) && params_.min_p == 0) return std::nullopt;
    const std::optional<Candidate> bound = collect_listed(shortlist);
    if (!bound) return std::nullopt;
    if (candidates_.size() >= top_k_) {
        keep_top_k();
        return choose();
    }
    // The top k reach past the list. That is harmless if min-p drops all the rest and top-p does not weigh them.
    if (params_.top_p != 1 || candidates_.size() < 2) return std::nullopt;
    const float best_logit = std::min_element(candidates_.begin(), candidates_.end())->logit;
    if (weight_of(double{bound->logit} - best_logit) >= share_of(full_weight, params_.min_p)) return std::nullopt;
    return choose();
}

// Gives a bound that no unlisted token beats, and leaves as candidates the tokens that reach it.
std::optional<Sampler::Candidate> Sampler::collect_listed(std::span<const Shortlist::Entry> shortlist) {
    candidates_.clear();
    for (const auto& [logit, token] : shortlist) {
        if (logit == infinity) return std::nullopt;
        candidates_.push_back({logit, static_cast<Token>(token)});
    }
    const size_t segments = shortlist.size() / Shortlist::kept;
    Candidate bound = {-infinity, 0};
    for (size_t segment = 1; segment <= segments; ++segment)
        bound = std::min(bound, candidates_[segment * Shortlist::kept - 1]);
    for (const Adjustment& adjustment : adjustments_) {
        const size_t first = adjustment.token % segments * Shortlist::kept;
        const auto list = std::span(candidates_).subspan(first, Shortlist::kept);
        if (const auto listed = std::ranges::find(list, adjustment.token, &Candidate::token); listed != list.end()) {
            listed->logit = adjusted(listed->logit, adjustment);
        } else {
            // An adjustment keeps the order of logits, so the segment's last one bounds this token's.
            const float highest = adjusted(shortlist[first + Shortlist::kept - 1].logit, adjustment);
            bound = std::min(bound, {highest, adjustment.token});
        }
    }
    std::erase_if(candidates_, [&](const Candidate& entry) {
        return entry.logit == -infinity || bound < entry || is_masked(entry.token);
    });
    return bound;
}

Token Sampler::choose() {
    const Candidate best = *std::min_element(candidates_.begin(), candidates_.end());
    if (candidates_.size() == 1) return best.token;
    cut_tail(best.logit);
    return draw(best.logit);
}

bool Sampler::collect_top_k(std::span<const float> logits) {
    candidates_.clear();
    threshold_ = -infinity;
    Token next = 0;
    for (const Adjustment& adjustment : adjustments_) {
        if (!offer_range(logits, next, adjustment.token)) return false;
        if (!offer(adjusted(logits[adjustment.token], adjustment), adjustment.token)) return false;
        next = adjustment.token + 1;
    }
    if (!offer_range(logits, next, vocabulary_size_)) return false;
    if (candidates_.size() > top_k_) keep_top_k();
    return true;
}

// Tokens come in rising order, so one that only ties with the threshold loses.
bool Sampler::offer(float logit, Token token) {
    if (logit <= threshold_ || is_masked(token)) return true;
    if (!std::isfinite(logit)) return false;
    candidates_.push_back({logit, token});
    if (candidates_.size() == 2 * top_k_) keep_top_k();
    return true;
}

bool Sampler::offer_range(std::span<const float> logits, Token begin, Token end) {
    for (Token stop = 0; begin < end; begin = stop) {
        stop = std::min(end, (begin / scan_block + 1) * scan_block);
        if (mask_ && mask_->word_of(begin) == 0) continue;
        if (stop - begin == scan_block && !any_above(&logits[begin], threshold_)) continue;
        for (Token token = begin; token < stop; ++token) {
            if (!offer(logits[token], token)) return false;
        }
    }
    return true;
}

void Sampler::keep_top_k() {
    std::nth_element(candidates_.begin(), candidates_.begin() + static_cast<ptrdiff_t>(top_k_ - 1), candidates_.end());
    candidates_.resize(top_k_);
    threshold_ = candidates_.back().logit;
}

// Top-p and min-p. Each keeps a run of the most likely tokens, so min-p can go first, provided that top-p measures
// against the weight of all.
void Sampler::cut_tail(float best_logit) {
    const bool in_token_order = std::cmp_equal(top_k_, vocabulary_size_);
    if (in_token_order && params_.top_p == 1 && params_.min_p == 0) return;

    const auto weight = [best_logit](const Candidate& entry) { return weight_of(double{entry.logit} - best_logit); };
    uint64_t total = 0;
    for (const Candidate& candidate : candidates_) total += weight(candidate);

    // Tokens under the second bound cannot reach 1 - p even all together, so they need not be sorted.
    const uint64_t least =
        std::max(share_of(full_weight, params_.min_p), share_of(total / candidates_.size(), 1.0 - params_.top_p));
    std::erase_if(candidates_, [&](const Candidate& candidate) { return weight(candidate) < least; });
    std::sort(candidates_.begin(), candidates_.end());
    if (params_.top_p == 1) return;

    const uint64_t wanted = share_of(total, params_.top_p);
    size_t kept = 1;
    for (uint64_t sum = full_weight; sum < wanted && kept < candidates_.size(); ++kept)
        sum += weight(candidates_[kept]);
    candidates_.resize(kept);
}

Token Sampler::draw(float best_logit) {
    const auto weight = [&](const Candidate& candidate) {
        return weight_of((double{candidate.logit} - best_logit) / params_.temperature);
    };
    uint64_t total = 0;
    for (const Candidate& candidate : candidates_) total += weight(candidate);

    const uint64_t point = random_below(total, random_state_);
    auto chosen = candidates_.begin();
    for (uint64_t sum = weight(*chosen); sum <= point; sum += weight(*chosen)) ++chosen;
    return chosen->token;
}

}  // namespace skiff
