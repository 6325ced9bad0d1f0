#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "support/test_support.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;

SamplingParams uncut() { return {.top_k = 0, .top_p = 1, .min_p = 0, .temperature = 1, .seed = 1}; }

std::vector<float> logits_of(std::vector<float> probabilities) {
    for (float& value : probabilities) value = std::log(value) + 3;
    return probabilities;
}

Sampler sampler_for(const SamplingParams& params, const std::vector<float>& logits) {
    return must(Sampler::create(params, static_cast<int32_t>(logits.size())));
}

std::vector<Token> draws(const SamplingParams& params, const std::vector<float>& logits, int count) {
    Sampler sampler = sampler_for(params, logits);
    std::vector<Token> tokens(count);
    for (Token& token : tokens) token = must(sampler.sample(logits));
    return tokens;
}

// Each token is drawn within four standard deviations of its share of `weights`; with weight zero, never.
void expect_shares(const SamplingParams& params, const std::vector<float>& logits, const std::vector<double>& weights) {
    constexpr int count = 20000;
    const std::vector<Token> tokens = draws(params, logits, count);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (size_t token = 0; token < logits.size(); ++token) {
        const double share = weights[token] / total;
        EXPECT_NEAR(std::count(tokens.begin(), tokens.end(), token), share * count,
                    4 * std::sqrt(count * share * (1 - share)))
            << "token " << token;
    }
}

Token greedy_after(SamplingParams params, const std::vector<Token>& history, const std::vector<float>& logits) {
    params.temperature = 0;
    Sampler sampler = sampler_for(params, logits);
    for (const Token token : history) sampler.accept(token);
    return must(sampler.sample(logits));
}

const std::vector<float> four = logits_of({0.1F, 0.4F, 0.2F, 0.3F});

TEST(Sampler, FollowsTheSoftmaxAtEachTemperature) {
    SamplingParams params = uncut();
    expect_shares(params, four, {1, 4, 2, 3});
    params.temperature = 0.5F;
    expect_shares(params, four, {1, 16, 4, 9});
    params.temperature = 1e-30F;
    expect_shares(params, four, {0, 1, 0, 0});
}

TEST(Sampler, TopPKeepsTheTokenThatCrossesIt) {
    SamplingParams params = uncut();
    params.top_p = 0.71F;
    expect_shares(params, four, {0, 4, 2, 3});
    params.top_p = 0.69F;
    expect_shares(params, four, {0, 4, 0, 3});
    params.top_p = 0;
    expect_shares(params, four, {0, 1, 0, 0});
}

TEST(Sampler, MinPIsAShareOfTheBest) {
    SamplingParams params = uncut();
    params.min_p = 0.4999F;
    expect_shares(params, four, {0, 4, 2, 3});
    params.min_p = 0.5001F;
    expect_shares(params, four, {0, 4, 0, 3});
}

TEST(Sampler, CutsInOrderAndBeforeTheTemperature) {
    // Top-p sees what top-k left: 4/7 is over 0.55.
    expect_shares({.top_k = 2, .top_p = 0.55F, .min_p = 0, .seed = 1}, four, {0, 1, 0, 0});
    // It does not see what min-p will leave.
    expect_shares({.top_k = 0, .top_p = 0.55F, .min_p = 0.6F, .temperature = 0.5F, .seed = 1}, four, {0, 16, 0, 9});
}

TEST(Sampler, FindsTheTopKAnywhereInALargeVocabulary) {
    std::vector<float> logits(1003);
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = static_cast<float>(i * 389 % 1003) * 1e-3F;
    SamplingParams params = uncut();
    params.top_k = 40;
    params.logit_bias = {{0, 2}, {1002, 2}};
    const std::vector<Token> tokens = draws(params, logits, 1000);
    for (Token token = 0; token < 1003; ++token) {
        const bool expected = token == 0 || token == 1002 || token * 389 % 1003 >= 1003 - 38;
        EXPECT_EQ(std::count(tokens.begin(), tokens.end(), token) > 0, expected) << token;
    }
}

TEST(Sampler, TiesGoToTheLowerToken) {
    EXPECT_EQ(greedy_after({}, {}, {1, 2, 2, 2}), 1);
    expect_shares({.top_k = 2, .seed = 1}, std::vector<float>(7, 1), {1, 1, 0, 0, 0, 0, 0});
}

TEST(Sampler, Penalizes) {
    EXPECT_EQ(greedy_after({.repeat_penalty = 2}, {0}, {4, 2.1F}), 1);
    EXPECT_EQ(greedy_after({.repeat_penalty = 2}, {0, 0}, {4, 1.9F}), 0);
    EXPECT_EQ(greedy_after({.repeat_penalty = 2}, {0}, {-1, -1.9F}), 1);
    EXPECT_EQ(greedy_after({.frequency_penalty = 1}, {0, 0}, {4, 2.1F}), 1);
    EXPECT_EQ(greedy_after({.presence_penalty = 1}, {0, 0}, {4, 2.9F}), 0);
    EXPECT_EQ(greedy_after({.presence_penalty = 1}, {0, 0}, {4, 3.1F}), 1);
    EXPECT_EQ(greedy_after({.logit_bias = {{0, 2}}, .repeat_penalty = 2}, {0}, {2, 2.1F}), 1);  // bias comes first
}

TEST(Sampler, PenalizesOnlyTheWindow) {
    const std::vector<float> logits = {3, 2, 1, 0};
    const std::vector<Token> history = {2, 2, 2, 0, 1, 1};
    EXPECT_EQ(greedy_after({.repeat_last_n = 0, .presence_penalty = 9}, history, logits), 0);
    EXPECT_EQ(greedy_after({.repeat_last_n = 2, .presence_penalty = 9}, history, logits), 0);
    EXPECT_EQ(greedy_after({.repeat_last_n = 3, .presence_penalty = 9}, history, logits), 2);
    EXPECT_EQ(greedy_after({.repeat_last_n = -1, .presence_penalty = 9}, history, logits), 3);
    EXPECT_EQ(greedy_after({.logit_bias = {{0, -9}}, .repeat_last_n = 1, .presence_penalty = 9}, history, logits), 2);
}

TEST(Sampler, AddsBiasesAndBans) {
    SamplingParams params = uncut();
    params.logit_bias = {{0, std::log(2.F)}, {1, -INFINITY}, {0, std::log(2.F)}};
    expect_shares(params, four, {4, 0, 2, 3});
    params.logit_bias = {{1, 3e38F}, {1, 3e38F}, {1, -INFINITY}};
    expect_shares(params, four, {1, 0, 2, 3});
    params.logit_bias = {{0, -INFINITY}};
    EXPECT_TRUE(fails_with(sampler_for(params, {1}).sample(std::vector<float>{1}), "banned"));
}

TEST(Sampler, ASeedFixesTheDraws) {
    // SplitMix64's published outputs for the seed 1234567, modulo the total weight 2^42, name these quarters.
    std::vector<Token> expected;
    for (const uint64_t bits : {6457827717110365317U, 3203168211198807973U}) expected.push_back(bits >> 40 & 3);
    SamplingParams params = uncut();
    params.seed = 1234567;
    EXPECT_EQ(draws(params, {0, 0, 0, 0}, 2), expected);

    EXPECT_EQ(draws({.seed = 5}, four, 64), draws({.seed = 5}, four, 64));
    EXPECT_NE(draws({.seed = 5}, four, 64), draws({.seed = 6}, four, 64));
    EXPECT_NE(draws({}, four, 64), draws({}, four, 64));
}

TEST(Sampler, RejectsLogitsThatAreNotFinite) {
    for (const float bad : {NAN, INFINITY}) {
        for (const int place : {0, 70, 99}) {
            std::vector<float> logits(100, 1);
            logits[place] = bad;
            EXPECT_TRUE(fails_with(sampler_for(SamplingParams::greedy(), logits).sample(logits), "not finite"));
        }
    }
}

using op::Shortlist;

std::vector<Shortlist::Entry> shortlist_of(const std::vector<float>& logits) {
    const int64_t segments = Shortlist::segments(std::ssize(logits));
    std::vector<Shortlist::Entry> entries;
    for (int64_t segment = 0; segment < segments; ++segment) {
        std::vector<Shortlist::Entry> list;
        for (int64_t token = segment; token < std::ssize(logits); token += segments)
            list.push_back({logits[token], static_cast<float>(token)});
        std::ranges::stable_sort(list, std::greater(), &Shortlist::Entry::logit);
        list.resize(Shortlist::kept, {-INFINITY, -1});
        entries.insert(entries.end(), list.begin(), list.end());
    }
    return entries;
}

// Two samplers must stay in step, the one using shortlists where it can. Gives the share of rows where it could.
double share_from_shortlists(SamplingParams params, int32_t vocabulary, float grain) {
    constexpr int rows = 60;
    params.seed = 3;
    Sampler whole = must(Sampler::create(params, vocabulary)), listed = whole;
    std::mt19937 random(vocabulary);
    std::vector<float> logits(vocabulary);
    int proven = 0;
    for (int row = 0; row < rows; ++row) {
        for (float& logit : logits) logit = std::round(-2 * std::log((random() + 1.0F) / 0x1p32F) / grain) * grain - 4;
        const Token wanted = must(whole.sample(logits));
        const std::optional<Token> token = listed.sample_shortlist(shortlist_of(logits));
        EXPECT_EQ(token ? *token : must(listed.sample(logits)), wanted) << vocabulary << " tokens, row " << row;
        proven += token.has_value();
        whole.accept(wanted);
        listed.accept(wanted);
    }
    return static_cast<double>(proven) / rows;
}

TEST(Sampler, AShortlistGivesTheSameTokensOrNone) {
    const std::vector<SamplingParams> usual = {
        SamplingParams::greedy(),
        {},
        {.logit_bias = {{1, -INFINITY}, {2, 1}}, .repeat_penalty = 1.3F, .presence_penalty = 1},
        {.top_k = 0, .top_p = 1, .min_p = 0.1F},
    };
    const std::vector<SamplingParams> hard = {
        uncut(),
        {.top_k = 0},
        {.top_k = 150, .top_p = 1, .min_p = 0, .temperature = 9},
        {.top_k = 0, .top_p = 1, .min_p = 1e-4F, .temperature = 9},
        {.logit_bias = {{2, 14}}},
        {.repeat_penalty = 0.2F, .frequency_penalty = -3, .temperature = 9},
    };
    for (const SamplingParams& params : usual) EXPECT_GT(share_from_shortlists(params, 3000, 1e-3F), 0.9);
    for (const auto* settings : {&usual, &hard})
        for (const SamplingParams& params : *settings)
            for (const int32_t vocabulary : {3, 4, 37, 2500}) share_from_shortlists(params, vocabulary, 2);
}

TEST(Sampler, AMaskActsAsBansWithOrWithoutAShortlist) {
    constexpr Token vocabulary = 2500;
    std::mt19937 random(1);
    std::vector<float> logits(vocabulary);
    int listed = 0;
    for (int row = 0; row < 60; ++row) {
        SamplingParams params = {.logit_bias = {{77, 3}}, .temperature = row % 2 * 2.0F, .seed = row};
        Sampler masked = sampler_for(params, logits);
        std::vector<uint32_t> words(vocabulary / 32);  // shorter than the logits
        for (uint32_t& word : words) word = random() % (1 + row % 3 * 5) == 0 ? random() : 0;
        const TokenMask mask = {words};
        for (Token token = 0; token < vocabulary; ++token) {
            logits[token] = -std::log((random() + 1.0F) / 0x1p32F);
            if (!mask.allows(token)) params.logit_bias.push_back({token, -INFINITY});
        }
        const Token wanted = draws(params, logits, 1)[0];
        const std::optional<Token> token = Sampler(masked).sample_shortlist(shortlist_of(logits), mask);
        listed += token.has_value();
        EXPECT_EQ(token.value_or(wanted), wanted) << "row " << row;
        EXPECT_EQ(must(masked.sample(logits, mask)), wanted) << "row " << row;
    }
    EXPECT_GT(listed, 20);
    EXPECT_LT(listed, 60);
}

TEST(Sampler, AShortlistIsRefusedWhenItHidesAContenderOrDamage) {
    std::vector<float> logits(80, 0);
    for (const int token : {3, 13, 23, 33, 43}) logits[token] = 5;
    EXPECT_TRUE(sampler_for({.top_k = 4}, logits).sample_shortlist(shortlist_of(logits)));
    EXPECT_FALSE(sampler_for({.top_k = 5}, logits).sample_shortlist(shortlist_of(logits)));
    logits[7] = INFINITY;
    EXPECT_FALSE(sampler_for(SamplingParams::greedy(), logits).sample_shortlist(shortlist_of(logits)));
}

TEST(Sampler, RejectsBadParameters) {
    EXPECT_TRUE(fails_with(Sampler::create({.temperature = NAN}, 4), "temperature"));
    EXPECT_TRUE(fails_with(Sampler::create({.top_p = 1.5F}, 4), "top-p"));
    EXPECT_TRUE(fails_with(Sampler::create({.min_p = -1}, 4), "min-p"));
    EXPECT_TRUE(fails_with(Sampler::create({.repeat_last_n = -2}, 4), "repeat-last-n"));
    EXPECT_TRUE(fails_with(Sampler::create({.repeat_penalty = 0}, 4), "repeat penalty"));
    EXPECT_TRUE(fails_with(Sampler::create({.frequency_penalty = INFINITY}, 4), "frequency"));
    EXPECT_TRUE(fails_with(Sampler::create({.presence_penalty = NAN}, 4), "presence"));
    EXPECT_TRUE(fails_with(Sampler::create({.logit_bias = {{4, 1}}}, 4), "outside the vocabulary"));
    EXPECT_TRUE(fails_with(Sampler::create({.logit_bias = {{1, INFINITY}}}, 4), "logit bias"));
}

}  // namespace
}  // namespace skiff
