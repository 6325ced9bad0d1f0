// What a context asks of its device: memory, plans and waits.
#include "engine/tiny_model.h"
#include "engine/watched_device.h"

namespace skiff::test {
namespace {

// f16 keys and values of two blocks, each with two heads of 32.
constexpr int64_t cache_bytes_per_token = 2 * 2 * 2 * 32 * 2;

class Resources : public testing::Test {
protected:
    Result<std::unique_ptr<Context>> load(ContextOptions options = {}) const {
        options.device = device;
        return Context::load(model.open(), options);
    }

    std::string device = watched_device();
    TinyModel model;
};

TEST_F(Resources, DefaultsComeFromTheModelAndTheDevice) {
    model.set("context_length", 1000);
    const auto context = must(load({.sequences = 3}));
    EXPECT_EQ(context->options().context_tokens, 1000);
    EXPECT_EQ(context->options().cache_tokens, 3 * 1024);
    EXPECT_EQ(context->options().micro_batch_tokens, 512);
    EXPECT_EQ(watch().reserved_bytes, 3 * 1024 * cache_bytes_per_token);
    EXPECT_EQ(must(load({.batch_tokens = 100}))->options().micro_batch_tokens, 100);
}

TEST_F(Resources, TrafficCountsOneRowOfAnUntiedEmbedding) {
    const auto untied = must(load());
    const int64_t row_bytes = TinyShape::width * 4, rope_bytes = 16 * 4;
    EXPECT_EQ(untied->traffic().cache_bytes_per_token, cache_bytes_per_token);
    EXPECT_EQ(untied->traffic().weight_bytes,
              untied->model().stored_bytes - (TinyShape::vocabulary - 1) * row_bytes + rope_bytes);
    model.remove("output.weight");
    const auto tied = must(load());
    EXPECT_EQ(tied->traffic().weight_bytes, tied->model().stored_bytes + rope_bytes);
}

TEST_F(Resources, TooLittleMemoryIsFoundBeforeAnythingIsLoaded) {
    watch().free_bytes = 100 << 10;
    EXPECT_TRUE(fails_with(load(), "not enough memory: the watched device has 100"));
    watch().free_bytes = 8 << 20;
    EXPECT_TRUE(fails_with(load({.context_tokens = 1'000'000}), "for a cache of 1000000 tokens"));
    EXPECT_TRUE(fails_with(load({.context_tokens = 8192, .batch_tokens = 8192, .micro_batch_tokens = 8192}),
                           "not enough memory"));
    EXPECT_EQ(watch().loads, 0);
    EXPECT_EQ(watch().reserved_bytes, 0);
}

TEST_F(Resources, TheDefaultContextShrinksToFit) {
    watch().free_bytes = 8 << 20;
    model.set("context_length", INT32_MAX);
    const auto context = must(load());
    EXPECT_GT(watch().reserved_bytes, watch().free_bytes / 2);
    EXPECT_LT(watch().reserved_bytes + context->model().stored_bytes, watch().free_bytes);
    EXPECT_EQ(context->options().context_tokens, watch().reserved_bytes / cache_bytes_per_token);
    EXPECT_TRUE(fails_with(context->check_tokens(random_tokens(20'000, 1)), "all that free memory holds"));
}

TEST_F(Resources, BadOptionsAreNamed) {
    EXPECT_TRUE(fails_with(load({.context_tokens = -1}), "the context length is -1"));
    EXPECT_TRUE(fails_with(load({.context_tokens = INT64_MAX}), "the context length"));
    EXPECT_TRUE(fails_with(load({.sequences = 0}), "the number of sequences is 0"));
    EXPECT_TRUE(fails_with(load({.batch_tokens = 0}), "the batch size is 0"));
    EXPECT_TRUE(fails_with(load({.micro_batch_tokens = -2}), "the micro-batch size is -2"));
    EXPECT_TRUE(fails_with(load({.context_tokens = 200, .cache_tokens = 100}), "cannot hold a context of 200"));
    EXPECT_TRUE(fails_with(load({.value_format = Format::q4_k}), "cannot be stored as q4_K"));
    EXPECT_TRUE(load({.context_tokens = 321}));
    model = TinyModel({.family = "gpt2"});
    EXPECT_TRUE(fails_with(load({.context_tokens = 321}), "321 tokens is longer than the 320 positions"));
}

TEST_F(Resources, ATokenCostsOneOfEachCall) {
    const auto context = must(load());
    watch() = {};
    append(*context, context->create_sequence(), random_tokens(70, 1), 1);
    EXPECT_EQ(watch().plans, 1);
    for (const int64_t calls : {watch().writes, watch().launches, watch().reads, watch().waits}) EXPECT_EQ(calls, 70);
}

TEST_F(Resources, AfterAWarmUpNoStepOfGenerationMakesAPlan) {
    const std::vector<Token> tokens = random_tokens(6, 1);
    const Logits wanted = logits_alone(*must(load()), tokens, 1);
    const auto context = must(load({.sequences = 5, .draft_tokens = 5}));
    ASSERT_TRUE(context->warm_up());
    EXPECT_EQ(context->cache().used_pages(), 0);
    watch().plans = 0;
    const auto predict = [&](const std::vector<Chunk>& chunks) {
        EXPECT_TRUE(context->predict(chunks, [](size_t, const Prediction&) { return Status(); }));
        for (const Chunk& chunk : chunks) context->free(chunk.sequence);
    };
    for (int count = 1; count <= 5; count++) {
        std::vector<Chunk> batch(count);
        for (Chunk& chunk : batch) chunk = {context->create_sequence(), std::span(tokens).first(1)};
        predict(batch);
        predict({{context->create_sequence(), std::span(tokens).first(count + 1), count + 1, count}});
    }
    EXPECT_EQ(watch().plans, 0);
    EXPECT_EQ(logits_alone(*context, tokens, 1), wanted);
}

TEST_F(Resources, APromptQueuesItsStepsWithoutOverwritingThem) {
    const std::vector<Token> tokens = random_tokens(200, 1);
    const Logits wanted = logits_alone(*must(load()), tokens, 1);
    const auto context = must(load({.micro_batch_tokens = 1}));
    watch() = {};
    EXPECT_EQ(logits_alone(*context, tokens, 1), wanted);
    EXPECT_GT(watch().waits, 1) << "the staging buffer never filled";
    EXPECT_LT(watch().waits, 10);
}

TEST_F(Resources, TheWorkspaceGrowsForAGreedyKernel) {
    const std::vector<Token> tokens = random_tokens(20, 1);
    const Logits wanted = logits_alone(*must(load()), tokens, 1);
    watch().tokens_wanting_scratch = 4;
    const auto context = must(load({.micro_batch_tokens = 16}));
    watch().plans = 0;
    for (int round = 0; round < 3; round++) EXPECT_EQ(logits_alone(*context, tokens, 1), wanted);
    EXPECT_EQ(watch().plans, 3) << "the plan for 16 tokens is compiled again, once";
}

}  // namespace
}  // namespace skiff::test
