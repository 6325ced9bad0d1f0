// Picks the next token from a row of logits.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/result.h"
#include "graph/ops.h"
#include "text/grammar/token_mask.h"

namespace skiff {

struct LogitBias {
    Token token = 0;
    float bias = 0;  // -infinity bans the token
};

// The steps run in the order of the fields. Defaults and meanings are llama.cpp's, so the temperature reshapes only
// what the cuts before it leave.
struct SamplingParams {
    std::vector<LogitBias> logit_bias;
    int32_t repeat_last_n = 64;   // how many of the latest tokens the penalties see; -1 for all
    float repeat_penalty = 1;     // divides a positive logit and multiplies a negative one
    float frequency_penalty = 0;  // subtracted for each occurrence
    float presence_penalty = 0;   // subtracted once
    int32_t top_k = 40;           // 0 or less keeps all
    float top_p = 0.95F;
    float min_p = 0.05F;
    float temperature = 0.8F;      // 0 or less takes the most likely token
    std::optional<uint64_t> seed;  // random if absent

    static SamplingParams greedy() { return {.temperature = 0}; }

    // All that can be checked without the model.
    Status validate() const;
};

// The sampling state of one sequence. A seed and the same logits give the same tokens on every platform.
// Nothing is allocated after create().
class Sampler {
public:
    static Result<Sampler> create(const SamplingParams& params, int32_t vocabulary_size);

    // Tells the penalties of a token in the sequence, be it from the prompt or from sample().
    void accept(Token token);

    // Fails if a logit is NaN or +infinity, or if every token is banned. A mask bans the tokens that it lacks.
    Result<Token> sample(std::span<const float> logits, std::optional<TokenMask> mask = {});
    // What sample() would give, from a row's op::Shortlist. If the tokens that the list leaves out could matter, or a
    // logit is not finite, it gives nothing and changes nothing.
    std::optional<Token> sample_shortlist(std::span<const op::Shortlist::Entry> shortlist,
                                          std::optional<TokenMask> mask = {});

private:
    struct Candidate {
        float logit;
        Token token;
        bool operator<(const Candidate& other) const;  // the more likely first
    };

    // A token whose logit differs from the model's.
    struct Adjustment {
        Token token;
        float bias = 0;
        int32_t occurrences = 0;
    };

    Sampler(const SamplingParams& params, int32_t vocabulary_size);
    std::vector<Adjustment>::iterator adjustment_for(Token token);
    float adjusted(float logit, const Adjustment& adjustment) const;
    bool collect_top_k(std::span<const float> logits);
    std::optional<Candidate> collect_listed(std::span<const op::Shortlist::Entry> shortlist);
    bool is_masked(Token token) const { return mask_ && !mask_->allows(token); }
    bool offer(float logit, Token token);
    bool offer_range(std::span<const float> logits, Token begin, Token end);
    void keep_top_k();
    Token choose();
    void cut_tail(float best_logit);
    Token draw(float best_logit);

    SamplingParams params_;
    int32_t vocabulary_size_;
    size_t top_k_;
    bool penalizes_;
    uint64_t random_state_;
    std::vector<Adjustment> adjustments_;  // by token
    std::vector<Token> recent_;            // a ring, once it holds repeat_last_n tokens
    size_t oldest_ = 0;
    std::vector<Candidate> candidates_;
    std::optional<TokenMask> mask_;  // of the call in progress
    float threshold_ = 0;            // no logit up to this can enter the top k
};

}  // namespace skiff
