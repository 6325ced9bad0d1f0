// Experts in the host's memory, with hot ones on a GPU and the others streamed there for long steps.
#include <gmock/gmock.h>

#include <filesystem>

#include "engine/deployment.h"
#include "engine/placing.h"
#include "engine/trace.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class OffloadingExperts : public Placing {
protected:
    static constexpr int64_t blocks = 3, experts = 16, long_step = 256;  // 32 tokens for each expert

    OffloadingExperts() {
        model = with_experts(blocks);
        options.context_tokens = 320;
        options.micro_batch_tokens = long_step;
    }

    static int64_t expert_bytes() { return 3 * TinyShape::width * TinyShape::hidden_width * int64_t{sizeof(float)}; }
    static PlacementOptions with_hot(int64_t count) { return {.cpu_expert_layers = INT32_MAX, .hot_experts = count}; }

    // Of a long step, and of short ones between which the hot experts change.
    static Logits prompt_and_tokens(Context& context) {
        const std::vector<Token> tokens = fixture_tokens(long_step + 40, 1);
        const SequenceId sequence = context.create_sequence();
        const Chunk silent = {sequence, std::span(tokens).first(long_step), 0};
        must(context.evaluate({&silent, 1}, {}));
        return append(context, sequence, std::span(tokens).subspan(long_step), 2);
    }

    // The hot experts' sum and the others' are added last, and a last bit may send a key to the next f16.
    ExpertCounts expect_close_logits(const std::string& devices, const PlacementOptions& placement) {
        const Logits wanted = prompt_and_tokens(*must(load(watched)));
        const auto context = must(load(devices, placement));
        EXPECT_LT(distance(prompt_and_tokens(*context), wanted), 1e-3);
        return context->expert_counts();
    }

    // Every token's router then ranks these two first.
    void favour(int first, int second) {
        std::vector<float> bias(experts);
        bias[first] = bias[second] = 100;
        for (int64_t block = 0; block < blocks; block++)
            model.add(fmt::format("blk.{}.exp_probs_b.bias", block), {experts}, bias);
    }
};

TEST_F(OffloadingExperts, KeepsTheLogits) {
    for (const int64_t hot : {1, 5, 16}) {
        SCOPED_TRACE(hot);
        const ExpertCounts counts = expect_close_logits(watched, with_hot(hot));
        EXPECT_EQ(counts.slots, 40 * 2 * blocks);
        EXPECT_GT(counts.hot_slots, 0);
        EXPECT_EQ(counts.hot_slots == counts.slots, hot == experts);
    }
    expect_close_logits(three_devices, with_hot(5));
    expect_close_logits("cpu,watched", {.shares = {1, 3}, .cpu_expert_layers = blocks, .hot_experts = 5});
    EXPECT_GT(expect_close_logits(watched, {.overrides = {moving("exps", "cpu")}, .hot_experts = 5}).hot_slots, 0);
}

TEST_F(OffloadingExperts, KeepsThemWithTheTunedKernelsOfTheCpu) {
    options.reference_kernels = false;
    for (const int64_t hot : {1, 15, 16}) {
        PlacementOptions placement = with_hot(hot);
        placement.streams_experts = false;
        EXPECT_EQ(expect_close_logits(watched, placement).streamed_bytes, 0);
    }
}

TEST_F(OffloadingExperts, KeepsThoseOfEveryConformanceModel) {
    SKIP_WITHOUT_SHARED("conformance/models");
    int mixtures = 0;
    for (const auto& entry : std::filesystem::directory_iterator(shared_path("conformance/models"))) {
        if (entry.path().extension() != ".gguf") continue;
        SCOPED_TRACE(entry.path().string());
        model = fixture(entry.path().stem());
        const auto is_router = [](const StoredTensor& tensor) { return tensor.name.ends_with("ffn_gate_inp.weight"); };
        if (std::ranges::none_of(model.tensors, is_router)) continue;
        mixtures++;
        const ExpertCounts counts = expect_close_logits(watched, with_hot(2));
        EXPECT_GT(counts.hot_slots, 0);
        EXPECT_LT(counts.hot_slots, counts.slots);
        EXPECT_GT(counts.streamed_bytes, 0);
    }
    EXPECT_GT(mixtures, 0);
}

TEST_F(OffloadingExperts, AStreamedStepIsThatOfTheGpuAloneAndSendsOnlyColdExperts) {
    const std::vector<Token> tokens = random_tokens(long_step, 1);
    const Logits wanted = logits_alone(*must(load(watched)), tokens);
    for (const int64_t hot : {0, 5}) {
        const auto context = must(load(watched, with_hot(hot)));
        EXPECT_TRUE(logits_alone(*context, tokens) == wanted);
        const int64_t sent = context->expert_counts().streamed_bytes;
        EXPECT_EQ(sent % ((experts - hot) * expert_bytes()), 0);
        EXPECT_GE(sent, (blocks - 1) * (experts - hot) * expert_bytes());
        logits_alone(*context, std::span(tokens).first(long_step - 1));
        EXPECT_EQ(context->expert_counts().streamed_bytes, sent) << "a shorter step is the CPU's";
    }
}

TEST_F(OffloadingExperts, ThoseThatAPromptUsedAreHotAfterIt) {
    favour(9, 14);
    const ExpertCounts counts = expect_close_logits(watched, with_hot(2));
    EXPECT_EQ(counts.swaps, 2 * blocks);
    // The last block sees only tokens that give logits, and so learns from the first 16 after the prompt.
    EXPECT_EQ(counts.slots - counts.hot_slots, 16 * 2);
}

TEST_F(OffloadingExperts, TheyTakeWhatMemoryIsLeft) {
    watch(0).free_bytes = 5 << 20;
    options.device = watched;
    options.placement = {.cpu_expert_layers = blocks};
    const MemoryUse use = must(plan_deployment(must(trace_file(model.open(), {})), options)).sizing.memory[0];
    const auto context = must(load(watched, options.placement));
    prompt_and_tokens(*context);
    EXPECT_THAT(report, testing::ContainsRegex("the output, [0-9]+ of the CPU's 48 experts, room to stream experts"));
    EXPECT_EQ(taken_bytes(0), use.weight_bytes + use.cache_bytes + use.working.total_bytes);
    EXPECT_LT(taken_bytes(0), watch(0).free_bytes);
    EXPECT_LT(use.spare_bytes, blocks * expert_bytes());
    EXPECT_TRUE(fails_with(load(watched, with_hot(experts)), "not enough memory"));
}

TEST_F(OffloadingExperts, TheyTakeNoMemoryThatAnotherDeviceLacks) {
    must(load("watched0,watched1",
              {.shares = {1, 1}, .cpu_expert_layers = 1, .hot_experts = 0, .streams_experts = false}));
    // A sixteenth is kept spare.
    watch(1).free_bytes = taken_bytes(1) * 16 / 15 + 64;
    must(load("watched0,watched1", {.shares = {1, 1}, .cpu_expert_layers = 1}));
    EXPECT_THAT(report, Not(HasSubstr("room to stream experts")));
}

TEST_F(OffloadingExperts, TheFitPrefersThemUnlessNearlyAllBlocksStay) {
    model = with_experts(8);
    options.micro_batch_tokens = 4;
    watch(0).free_bytes = 6 << 20;
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers}),
                ElementsAre(HasSubstr("of the CPU's 128 experts"), "cpu has the input, parts of blocks 0-7"));
    watch(0).free_bytes = 11 << 20;
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers}),
                ElementsAre(HasSubstr("watched has blocks 0-7"), "cpu has the input, parts of block 0"));
}

TEST_F(OffloadingExperts, NoBlockLeavesIfTheEmbeddingIsEnough) {
    options.micro_batch_tokens = 4;
    must(load(watched));
    watch(0).free_bytes = (taken_bytes(0) - model.open().find("token_embd.weight")->byte_size() / 2) * 16 / 15;
    // So many, with the lanes that bring them, take more than their block does whole.
    must(load(watched, {.gpu_layers = fitted_layers, .hot_experts = experts - 2}));
    EXPECT_THAT(report, HasSubstr("cpu has the input:"));
}

TEST_F(OffloadingExperts, OtherFlagsRuleThemOut) {
    const auto is_unhelped = ElementsAre(Not(HasSubstr("experts")), HasSubstr("cpu has"));
    EXPECT_THAT(parts_of(watched, {.cpu_expert_layers = blocks, .hot_experts = 0, .streams_experts = false}),
                is_unhelped);
    EXPECT_THAT(parts_of(watched, {.overrides = {moving("down_exps", "cpu")}}), is_unhelped);
    must(load(watched, {.hot_experts = 3}));
    EXPECT_THAT(report, HasSubstr("--hot-experts: no block has its experts on the CPU"));
    EXPECT_TRUE(fails_with(load(watched, {.split_mode = SplitMode::tensor, .hot_experts = 3}), "-sm tensor"));
    options.deterministic = true;
    EXPECT_TRUE(fails_with(load(watched, with_hot(3)), "--hot-experts cannot go with --deterministic"));
}

TEST_F(OffloadingExperts, TheyOutliveAStepThatBreaksOff) {
    const Logits wanted = prompt_and_tokens(*must(load(watched)));
    const auto context = must(load(watched, with_hot(5)));
    const std::vector<Token> tokens = random_tokens(long_step, 2);
    const Chunk chunk = {context->create_sequence(), tokens, 0};
    watch(0).launches_fail = true;
    EXPECT_TRUE(fails_with(context->evaluate({&chunk, 1}, {}), "the device is lost"));
    watch(0).launches_fail = false;
    must(context->recover());
    EXPECT_LT(distance(prompt_and_tokens(*context), wanted), 1e-3);
}

}  // namespace
}  // namespace skiff::test
