#include "engine/context.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "device/registry.h"
#include "engine/tiny_model.h"

namespace skiff::test {
namespace {

class ContextTest : public OnEachDevice {
protected:
    void check_family(const std::string& family) const {
        const std::string stem = shared_path("conformance/models/" + family);
        const auto expected = nlohmann::json::parse(must(read_file(stem + ".json")));
        const std::vector<Token> tokens = expected["tokens"];
        const std::string bytes = must(read_file(stem + ".logits"));
        Logits wanted(bytes.size() / sizeof(float));
        std::memcpy(wanted.data(), bytes.data(), bytes.size());

        // A reference may vouch for only some rows.
        const auto compared = [&](const Logits& all) {
            if (!expected.contains("rows")) return all;
            const size_t width = all.size() / tokens.size();
            Logits kept;
            for (const size_t row : expected["rows"]) std::copy_n(&all[row * width], width, std::back_inserter(kept));
            return kept;
        };

        const auto context = load(must(ModelFile::open(stem + ".gguf")));
        for (const size_t step : {tokens.size(), size_t{23}, size_t{3}, size_t{1}}) {
            const SequenceId sequence = context->create_sequence();
            EXPECT_LT(distance(compared(append(*context, sequence, tokens, step)), compared(wanted)),
                      expected["tolerance"].get<double>())
                << family << ", " << step << " tokens a step";
            context->free(sequence);
        }
    }

    // For a prompt and then single tokens, since different kernels serve them.
    double distance_from_f16(const ModelFile& file, Format keys, Format values) const {
        const std::vector<Token> tokens = random_tokens(70, 1);
        const auto run = [&](const ContextOptions& options) {
            const auto context = load(file, options);
            const SequenceId sequence = context->create_sequence();
            Logits logits = append(*context, sequence, std::span(tokens).first(60));
            const Logits later = append(*context, sequence, std::span(tokens).subspan(60), 1);
            logits.insert(logits.end(), later.begin(), later.end());
            return logits;
        };
        return distance(run({.key_format = keys, .value_format = values}), run({}));
    }
};

std::vector<Token> joined(std::span<const Token> first, const std::vector<Token>& second) {
    std::vector<Token> tokens(first.begin(), first.end());
    tokens.insert(tokens.end(), second.begin(), second.end());
    return tokens;
}

TEST_P(ContextTest, FamiliesMatchTheReference) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const char* family : {"llama", "gpt2", "qwen2", "qwen3", "qwen3moe", "gpt-oss"}) check_family(family);
}

TEST_P(ContextTest, PhiGemmaAndLatentFamiliesMatchTheReference) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const char* family : {"phi3", "gemma3", "gemma4", "gemma4-moe", "minicpm3", "deepseek2"}) check_family(family);
}

TEST_P(ContextTest, SparseFamiliesMatchTheReference) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const char* family : {"deepseek32", "glm-dsa", "deepseek4", "qwen4exp", "qwen4exp-blocks"})
        check_family(family);
}

TEST_P(ContextTest, RecurrentFamiliesMatchTheReference) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const char* family : {"mamba", "mamba2", "qwen35", "qwen35moe", "qwen3next"}) check_family(family);
}

TEST_P(ContextTest, RaggedBatchEqualsEachAlone) {
    // More tokens and more sequences than one step takes.
    const auto context = load({.sequences = 3, .micro_batch_tokens = 48});
    const std::vector<int64_t> earlier = {64, 0, 5, 63, 0}, added = {1, 70, 2, 20, 1}, outputs = {1, 50, 0, 3, 1};
    std::vector<std::vector<Token>> tokens(earlier.size());
    std::vector<Chunk> chunks(earlier.size());
    for (size_t i = 0; i < chunks.size(); i++) {
        tokens[i] = random_tokens(earlier[i] + added[i], i);
        chunks[i] = {context->create_sequence(), std::span(tokens[i]).subspan(earlier[i]), outputs[i]};
        append(*context, chunks[i].sequence, std::span(tokens[i]).first(earlier[i]));
    }
    std::vector<Logits> logits(chunks.size());
    must(context->evaluate(chunks, [&](size_t chunk, std::span<float> row) -> Status {
        logits[chunk].insert(logits[chunk].end(), row.begin(), row.end());
        return {};
    }));
    for (size_t i = 0; i < chunks.size(); i++) {
        EXPECT_EQ(context->length(chunks[i].sequence), earlier[i] + added[i]);
        ASSERT_EQ(logits[i].size(), outputs[i] * TinyShape::vocabulary);
        if (outputs[i] == 0) continue;
        EXPECT_LT(distance(logits[i], logits_alone(*context, tokens[i], outputs[i])), batching_tolerance) << i;
    }
}

TEST_P(ContextTest, RollbackForgetsTokens) {
    const auto context = load({.sequences = 2});
    const std::vector<Token> first = random_tokens(100, 1), other = random_tokens(10, 2);
    const SequenceId sequence = context->create_sequence();
    append(*context, sequence, first);
    for (const int64_t length : {90, 64, 60, 0}) {
        must(context->truncate(sequence, length));
        const Logits wanted = logits_alone(*context, joined(std::span(first).first(length), other), other.size());
        EXPECT_LT(distance(append(*context, sequence, other), wanted), batching_tolerance) << length;
    }
}

TEST_P(ContextTest, ForksGoTheirOwnWays) {
    for (const Format format : {Format::f16, Format::q8_0}) {
        const auto context = load({.sequences = 2, .key_format = format, .value_format = format});
        const std::vector<Token> shared = random_tokens(70, 1), left = random_tokens(8, 2), right = random_tokens(8, 3);
        const SequenceId original = context->create_sequence();
        append(*context, original, shared);
        const SequenceId copy = context->fork(original);
        EXPECT_EQ(context->cache().used_pages(), 2);

        append(*context, original, std::span(left).first(4));
        const Logits of_copy = append(*context, copy, right);
        const Logits of_original = append(*context, original, std::span(left).last(4));
        EXPECT_EQ(context->cache().used_pages(), 3);
        EXPECT_LT(distance(of_copy, logits_alone(*context, joined(shared, right), 8)), batching_tolerance);
        EXPECT_LT(distance(of_original, logits_alone(*context, joined(shared, left), 4)), batching_tolerance);
    }
}

TEST_P(ContextTest, RetiredPrefixServesTwoContinuations) {
    const auto context = load({.sequences = 2});
    const std::vector<Token> first = random_tokens(140, 1), ending = random_tokens(5, 2);
    const SequenceId sequence = context->create_sequence();
    append(*context, sequence, first);
    context->retire(sequence);
    // The first branches off inside a page, which must stay whole for the second.
    for (const int64_t common : {70, 140}) {
        const std::vector<Token> tokens = joined(std::span(first).first(common), ending);
        const SequenceId reused = context->reuse_prefix(tokens);
        ASSERT_EQ(context->length(reused), common);
        EXPECT_LT(distance(append(*context, reused, ending), logits_alone(*context, tokens, 5)), batching_tolerance);
        context->free(reused);
    }
}

// Rounding to a format has a relative error near these. Logits move by about as much.
double rounding_of(Format format) {
    switch (format) {
        case Format::q4_0: return 0.09;
        case Format::q8_0: return 0.006;
        case Format::bf16: return 0.002;
        default: return 0;
    }
}

TEST_P(ContextTest, EveryCachePairTracksF16) {
    const ModelFile file = TinyModel({.key_size = 64, .value_size = 64, .blocks = 1}).open();
    const std::vector<Format> formats = {Format::f16, Format::bf16, Format::q8_0, Format::q4_0};
    for (const Format keys : formats) {
        for (const Format values : formats) {
            if (keys == Format::f16 && values == Format::f16) continue;
            const double error = distance_from_f16(file, keys, values);
            SCOPED_TRACE(fmt::format("{} keys, {} values", info(keys).name, info(values).name));
            EXPECT_LT(error, 1.5 * std::hypot(rounding_of(keys), rounding_of(values)) + batching_tolerance);
            EXPECT_GT(error, 0) << "the format was not used";
        }
    }
}

TEST_P(ContextTest, HeadsThatAreNotWholeBlocksTrackF16) {
    for (const auto& [keys, values] : {std::pair{72, 72}, {80, 80}, {100, 100}, {96, 40}}) {
        const ModelFile file = TinyModel({.heads = 2, .key_size = keys, .value_size = values, .blocks = 1}).open();
        EXPECT_LT(distance_from_f16(file, Format::q8_0, Format::q8_0), 0.02) << keys;
    }
}

TEST_P(ContextTest, JoinedProjectionsEqualSeparateOnes) {
    TinyModel model({.blocks = 1});
    std::vector<float> weights, biases;
    for (const auto& [name, rows] : {std::pair{"blk.0.attn_q", 128}, {"blk.0.attn_k", 64}, {"blk.0.attn_v", 64}}) {
        const std::string weight = fmt::format("{}.weight", name), bias = fmt::format("{}.bias", name);
        for (const float value : model.values(weight)) weights.push_back(value);
        model.add(weight, {rows, TinyShape::width}, model.values(weight), Format::q8_0).add(bias, {rows}, Format::f16);
        for (const float value : model.values(bias)) biases.push_back(value);
    }
    const std::vector<Token> tokens = random_tokens(9, 1);
    const Logits separate = logits_alone(*load(model.open()), tokens);

    for (const char* part : {"q.weight", "k.weight", "v.weight", "q.bias", "k.bias", "v.bias"})
        model.remove(fmt::format("blk.0.attn_{}", part));
    model.add("blk.0.attn_qkv.weight", {256, TinyShape::width}, weights, Format::q8_0);
    model.add("blk.0.attn_qkv.bias", {256}, biases);
    EXPECT_EQ(logits_alone(*load(model.open()), tokens), separate);
}

TEST_P(ContextTest, WindowHidesOlderTokens) {
    const auto context = load(TinyModel({.blocks = 1}).set("attention.sliding_window", 8).open());
    std::vector<Token> tokens = random_tokens(20, 1);
    const Logits before = logits_alone(*context, tokens, 1);
    tokens[11]++;
    EXPECT_LT(distance(logits_alone(*context, tokens, 1), before), batching_tolerance);
    tokens[12]++;
    EXPECT_GT(distance(logits_alone(*context, tokens, 1), before), 10 * batching_tolerance);
}

TEST_P(ContextTest, BadBatchesChangeNothing) {
    const auto context = load({.context_tokens = 100, .sequences = 2, .cache_tokens = 128});
    const std::vector<Token> tokens = random_tokens(70, 1), too_high = {1, 260}, negative = {-1};
    const SequenceId sequence = context->create_sequence(), other = context->create_sequence();
    append(*context, sequence, std::span(tokens).first(40));
    const auto few = std::span(tokens).subspan(40);
    const auto evaluate = [&](const std::vector<Chunk>& chunks) { return context->evaluate(chunks, {}); };

    EXPECT_TRUE(fails_with(evaluate({{sequence, too_high}}), "token id 260 is outside the model's vocabulary of 260"));
    EXPECT_TRUE(fails_with(evaluate({{sequence, negative}}), "token id -1"));
    EXPECT_TRUE(fails_with(evaluate({{sequence, tokens}}), "110 tokens do not fit in the context of 100"));
    EXPECT_TRUE(fails_with(evaluate({{sequence, {}}}), "no tokens"));
    EXPECT_TRUE(fails_with(evaluate({{sequence, few, 31}}), "30 tokens cannot give 31 rows"));
    EXPECT_TRUE(fails_with(evaluate({{sequence, few}, {sequence, few}}), "appears twice"));
    EXPECT_TRUE(fails_with(evaluate({{SequenceId{9}, few}}), "no sequence 9"));
    EXPECT_TRUE(fails_with(evaluate({{other, few}, {sequence, few}}), "cache of 128 tokens has no room"));
    EXPECT_TRUE(fails_with(context->truncate(sequence, 41), "40 tokens cannot be cut to 41"));
    const Chunk chunk = {sequence, std::span(tokens).first(30)};
    const LogitsSink refuse = [](size_t, std::span<float>) -> Status { return fail("the disk is full"); };
    EXPECT_TRUE(fails_with(context->evaluate({&chunk, 1}, refuse), "the disk is full"));

    EXPECT_EQ(context->length(other), 0);
    EXPECT_EQ(context->cache().used_pages(), 1);
    const Logits logits = append(*context, sequence, few);
    context->free(sequence);
    EXPECT_LT(distance(logits, logits_alone(*context, tokens, 30)), batching_tolerance);
}

TEST_P(ContextTest, ProfileTimesEachKernel) {
    const auto context = load();
    const std::vector<Token> tokens = {7};
    const Chunk chunk = {context->create_sequence(), tokens};
    int attentions = 0;
    double seconds = 0;
    for (const KernelTime& time : must(context->profile({&chunk, 1}))) {
        EXPECT_FALSE(time.kernel.empty());
        attentions += time.node.as<op::Attention>() != nullptr;
        seconds += time.seconds;
    }
    EXPECT_EQ(attentions, 2);
    EXPECT_GT(seconds, 0);
    EXPECT_EQ(context->length(chunk.sequence), 1);
}

RUN_ON_EACH_DEVICE(ContextTest);

TEST(Context, PortableKernelsRunAModel) {
    if (std::ranges::count(backends(), "interpreter", &Backend::name) == 0) GTEST_SKIP() << "it is not built";
    const ModelFile file = TinyModel({.family = "qwen3", .heads = 2, .blocks = 1}).open();
    const auto run = [&](const char* device) {
        const auto context = must(Context::load(file, {.device = device, .key_format = Format::q8_0}));
        return append(*context, context->create_sequence(), random_tokens(3, 1), 2);
    };
    EXPECT_LT(distance(run("interpreter"), run("cpu")), batching_tolerance);
}

TEST(Context, FindsNonFiniteLogitsAnywhere) {
    using Limits = std::numeric_limits<float>;
    Logits logits(70, Limits::lowest());
    EXPECT_TRUE(check_finite(logits));
    for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
        for (float& logit : logits) {
            logit = bad;
            EXPECT_TRUE(fails_with(check_finite(logits), "non-finite"));
            logit = Limits::max();
        }
    }
}

}  // namespace
}  // namespace skiff::test
