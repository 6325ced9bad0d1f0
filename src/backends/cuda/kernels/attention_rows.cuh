// What the attention kernels share: which keys a query sees, and how a product becomes a score.
//
// The query heads that share a cache head are handled together, as the rows token * GROUP + head of a sequence.
// Scores are in powers of two.
//
// From the host: KeyPages, ValuePages, HEADS, SCALE, CAUSAL, WINDOW, SOFT_CAP, BIAS_HEADS (0 without a bias),
// SLOPES, SINKS, ROTATION, OUTPUT_SIZE, SPLIT_KEY_TOKENS, SEGMENT_KEYS (0 unless ordered_softmax.cuh applies) and
// sequence_count().
#pragma once

#include "cache_pages.cuh"

constexpr int CACHE_HEADS = KeyPages::HEADS, GROUP = HEADS / CACHE_HEADS;
// Scores that are only scaled, upwards, keep their order: the scaling can wait for the exponential.
constexpr bool ONLY_SCALED = SOFT_CAP == 0 && BIAS_HEADS == 0 && !SLOPES && SCALE > 0;

// A new maximum gets the weight 2^8, which keeps small weights clear of f16 underflow. Sums are not rescaled again
// until a weight would pass 2^14.
constexpr float HEADROOM = 8, WEIGHT_LIMIT = 14;

// These two take a score, or if ONLY_SCALED the product itself. Roundings are spelled out, so that all kernels agree.
constexpr float SCORE_UNIT = ONLY_SCALED ? SCALE * LOG2_E : 1;
DEVICE float weight_of(float score, float reference) { return fast_exp2(__fmaf_rn(score, SCORE_UNIT, -reference)); }
// Makes room for scores up to `top`, and gives what to multiply earlier sums by.
DEVICE float raise_reference(float& reference, float top) {
    const float before = reference, score = __fmul_rn(top, SCORE_UNIT);
    if (score - before > WEIGHT_LIMIT) reference = score - HEADROOM;
    return fast_exp2(before - reference);
}

struct __align__(16) Sequence {
    int first_token, token_count, length, first_entry;

    DEVICE int rows() const { return token_count * GROUP; }
    DEVICE int position(int row) const { return length - token_count + row / GROUP; }
    // The query's index among all tokens' heads.
    DEVICE u64 query(int row, int cache_head) const {
        return u64(first_token + row / GROUP) * HEADS + cache_head * GROUP + row % GROUP;
    }
    DEVICE int first_key(int row) const { return WINDOW ? max(position(row) - WINDOW + 1, 0) : 0; }
    DEVICE int end_key(int row) const { return CAUSAL ? max(position(row) + 1, 0) : length; }
    // Sequences with few queries go to attend_split_keys.cu or attend_in_order.cu, the others to attend_prompt.cu.
    DEVICE bool has_few_queries() const { return token_count <= SPLIT_KEY_TOKENS; }
};

struct ScoreTerms {
    const float* bias;
    u64 bias_width;
    const float* slopes;
};

class QueryRow {
public:
    // A row past the sequence's last stands for that one.
    DEVICE void load(const Sequence& sequence, int row, int cache_head, const ScoreTerms& terms) {
        row = min(row, sequence.rows() - 1);
        const u64 query = sequence.query(row, cache_head);
        first_key_ = sequence.first_key(row), end_key_ = sequence.end_key(row), position_ = sequence.position(row);
        slope_ = SLOPES ? __ldcg(terms.slopes + query % HEADS) : 1;
        bias_ = terms.bias + (BIAS_HEADS == 1 ? query / HEADS : query) * terms.bias_width;
    }

    DEVICE bool sees(int key) const { return (!WINDOW || key >= first_key_) && key < end_key_; }

    // Of a key that the row sees; for another the result means nothing.
    DEVICE float score(float product, int key) const {
        if (ONLY_SCALED) return product * (SCALE * LOG2_E);
        float score = __fmul_rn(product, SCALE);
        if constexpr (SOFT_CAP != 0) score = __fmul_rn(SOFT_CAP, tanhf(score / SOFT_CAP));
        if (BIAS_HEADS > 0) {
            const float bias = sees(key) ? __ldcg(bias_ + key) : 0;
            if (bias == minus_infinity()) return bias;
            score = __fmaf_rn(slope_, bias, score);
        } else if (SLOPES) {
            score = __fmaf_rn(-slope_, abs(position_ - key), score);
        }
        return __fmul_rn(score, LOG2_E);
    }

private:
    int first_key_, end_key_, position_;
    float slope_;
    const float* bias_;
};

// What to multiply a row's weighted sum by, when its weights are 2^(score - reference) and add up to `total`.
DEVICE float normalizer(float reference, float total, const float* sinks, int head) {
    if (total == 0) return 0;
    return 1 / (SINKS ? total + fast_exp2(__fmaf_rn(__ldcg(sinks + head), LOG2_E, -reference)) : total);
}

// Lane i's share of the sequence table, from `first` on. Past its end lie sequences without tokens.
DEVICE Sequence lane_sequence(const Sequence* sequences, int count, int first) {
    return first + lane_id() < count ? sequences[first + lane_id()] : Sequence{};
}

DEVICE Sequence from_lane(const Sequence& s, int lane) {
    const auto take = [&](int value) { return __shfl_sync(ALL_LANES, value, lane); };
    return {take(s.first_token), take(s.token_count), take(s.length), take(s.first_entry)};
}
