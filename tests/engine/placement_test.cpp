// A model on several devices. The watched ones all run the same plain kernels, so where a node runs changes no bit.
#include <gmock/gmock.h>

#include <filesystem>
#include <numeric>

#include "base/strings.h"
#include "device/registry.h"
#include "engine/deployment.h"
#include "engine/placing.h"
#include "engine/session.h"
#include "engine/trace.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Neighbouring tensors land on different devices, so that nearly every kind of value must cross.
std::vector<TensorOverride> scattering() {
    std::vector<TensorOverride> overrides;
    for (size_t device = 0; device < watched_devices; device++) {
        const auto matches = [device](std::string_view name) {
            return std::accumulate(name.begin(), name.end(), size_t{0}) % watched_devices == device;
        };
        overrides.push_back({"a third", matches, fmt::format("watched{}", device)});
    }
    return overrides;
}

TEST_F(Placing, ChangesNoLogit) {
    for (const std::string family : {"llama", "gpt2", "mamba2", "qwen35"}) {
        SCOPED_TRACE(family);
        model = TinyModel({.family = family, .blocks = 3});
        expect_same_logits(three_devices, {});
        expect_same_logits(watched, {.overrides = scattering()});
    }
    model = with_experts(2);
    expect_same_logits(watched, {.cpu_expert_layers = 2, .hot_experts = 0});
    model.remove("output.weight");
    expect_same_logits(watched, {.gpu_layers = 1});
}

TEST_F(Placing, ChangesNoLogitOfAConformanceModel) {
    SKIP_WITHOUT_SHARED("conformance/models");
    options.context_tokens = 64;
    for (const auto& entry : std::filesystem::directory_iterator(shared_path("conformance/models"))) {
        if (entry.path().extension() != ".gguf") continue;
        SCOPED_TRACE(entry.path().string());
        model = fixture(entry.path().stem());
        expect_same_logits(three_devices, {});
        expect_same_logits(watched, {.overrides = scattering()});
    }
}

TEST_F(Placing, FlagsSayWhereLayersGo) {
    EXPECT_THAT(parts_of(watched, {.gpu_layers = 3}),
                ElementsAre("watched has blocks 3-4, the output", "cpu has the input, blocks 0-2"));
    EXPECT_THAT(parts_of(watched, {.gpu_layers = 5}), ElementsAre()) << "as many as there are blocks means all";
    EXPECT_THAT(parts_of(three_devices, {.split_mode = SplitMode::none}), ElementsAre());
    EXPECT_THAT(parts_of(three_devices, {.shares = {2, 0, 1}}),
                ElementsAre("watched0 has the input, blocks 0-3", "watched2 has block 4, the output"));
    EXPECT_THAT(
        parts_of("watched1,watched0", {.gpu_layers = 4, .shares = {1, 3}}),
        ElementsAre("watched1 has block 2", "watched0 has blocks 3-4, the output", "cpu has the input, blocks 0-1"));
    watch(1).free_bytes *= 5;
    EXPECT_THAT(parts_of("watched0,watched1", {}),
                ElementsAre("watched0 has the input, block 0", "watched1 has blocks 1-4, the output"));

    watched_device();
    EXPECT_EQ(must(load(watched, {.gpu_layers = 0}))->device().backend(), "cpu");
    EXPECT_EQ(taken_bytes(0), 0);
}

TEST_F(Placing, TheFirstOverrideThatMatchesCounts) {
    model = with_experts(3);
    EXPECT_THAT(parts_of(watched, {.overrides = {moving("1.ffn_up_exps", "watched1"), moving("1.ffn_up", "watched2")},
                                   .cpu_expert_layers = 2,
                                   .hot_experts = 0}),
                ElementsAre("watched has blocks 0-2, the output", "watched1 has parts of block 1",
                            "cpu has the input, parts of blocks 0-1"));
    EXPECT_EQ(watch(1).loaded_bytes, model.open().find("blk.1.ffn_up_exps.weight")->byte_size());
    EXPECT_EQ(watch(1).reserved_bytes, 0);
}

TEST_F(Placing, MistakesAreNamed) {
    EXPECT_TRUE(fails_with(load("watched,watched0"), "watched is listed twice"));
    EXPECT_TRUE(fails_with(load("watched,watched7"), "there is no watched7"));
    EXPECT_TRUE(fails_with(load(watched, {.shares = {1, 1}}), "-ts has 2 values, for 1 device(s)"));
    EXPECT_TRUE(fails_with(load(watched, {.overrides = {moving("ffn", "tpu")}}), "unknown device 'tpu'"));
    must(load(watched, {.overrides = {moving("exps", "cpu")}, .cpu_expert_layers = 1}));
    EXPECT_THAT(report, HasSubstr("no tensor's name matches exps"));
    EXPECT_THAT(report, HasSubstr("has no experts"));
}

TEST_F(Placing, APromptKeepsEveryDeviceBusy) {
    const auto context = must(load(three_devices));
    logits_alone(*context, random_tokens(16, 1), 1);
    EXPECT_EQ(watch(0).most_busy_devices, 3);

    const SequenceId sequence = context->create_sequence();
    watched_device();
    append(*context, sequence, random_tokens(5, 1), 1);
    for (int device = 0; device < watched_devices; device++) {
        EXPECT_EQ(watch(device).plans, 1);
        EXPECT_EQ(watch(device).launches, 5);
        EXPECT_EQ(watch(device).reads, 5);
    }
}

TEST_F(Placing, PrefixesAndSavedStatesSpanTheDevices) {
    model = TinyModel({.family = "qwen35", .blocks = 4});
    options.sequences = 2;
    options.micro_batch_tokens = 16;
    const std::vector<Token> tokens = random_tokens(40, 1), next = random_tokens(2, 2);
    const auto whole = must(load(watched)), split = must(load(three_devices));
    const auto fill = [&](Context& context) {
        const Chunk chunk = {context.create_sequence(), tokens, 0};
        must(context.evaluate({&chunk, 1}, {}));
        return chunk.sequence;
    };
    const TemporaryFolder folder;
    const SequenceId original = fill(*whole);
    must(whole->save_state(original, folder / "whole"));
    const Logits wanted = append(*whole, original, next);

    // Each of these meets steps that have not reached the last device yet.
    const SequenceId shared = fill(*split);
    const SequenceId fork = split->fork(shared);
    EXPECT_TRUE(append(*split, fork, next) == wanted) << "a copied page";
    for (const SequenceId done : {shared, fork}) split->free(done);
    const SequenceId saved = fill(*split);
    must(split->save_state(saved, folder / "split"));
    EXPECT_TRUE(append(*whole, must(whole->restore_state(folder / "split")), next) == wanted);

    split->retire(saved);
    std::vector<Token> longer = tokens;
    longer.push_back(next[0]);
    const SequenceId reused = split->reuse_prefix(longer);
    ASSERT_EQ(split->length(reused), 40);
    EXPECT_TRUE(append(*split, reused, next) == wanted);
    const auto other = must(load("watched2,watched1"));
    EXPECT_TRUE(append(*other, must(other->restore_state(folder / "whole")), next) == wanted);
}

TEST_F(Placing, AStepThatBreaksOffEmptiesTheCache) {
    const Request request = greedy(random_tokens(20, 1), 3);
    const std::vector<Token> wanted = Session(must(load(watched))).run(request).tokens;
    Session session(must(load(three_devices)));
    const RequestId first = session.submit(request);
    session.step();
    session.step();
    // The engine takes these two steps for done, and would offer them to the next request.
    session.engine.cancel(first);
    watch(2).launches_fail = true;
    EXPECT_TRUE(fails_with(session.run(greedy({1}, 1)).completion->status, "the device is lost"));
    watch(2).launches_fail = false;
    const Reply reply = session.run(request);
    EXPECT_EQ(reply.completion->cached_tokens, 0);
    EXPECT_EQ(reply.tokens, wanted);
}

TEST_F(Placing, TheEstimateIsWhatIsTaken) {
    model = with_experts(3);
    options.device = "watched0,watched1";
    options.placement = {.cpu_expert_layers = 1, .hot_experts = 0};
    watch(1).reserve_unit = 2 << 20;
    watch(1).loading_bytes = 1 << 20;
    const Sizing sizing = must(plan_deployment(must(trace_file(model.open(), {})), options)).sizing;
    const auto context = must(load(options.device, options.placement));
    append(*context, context->create_sequence(), random_tokens(7, 1));
    for (int device = 0; device < 2; device++) {
        EXPECT_EQ(watch(device).loaded_bytes, sizing.memory[device].weight_bytes);
        EXPECT_EQ(watch(device).reserved_bytes, sizing.memory[device].cache_bytes);
        EXPECT_EQ(watch(device).allocated_bytes, sizing.memory[device].working.total_bytes);
        EXPECT_THAT(report, HasSubstr(format_bytes(watch(device).loaded_bytes) + " of weights"));
    }
}

TEST_F(Placing, FitsAsManyLayersAsMemoryHolds) {
    watch(0).free_bytes = 700 << 10;
    EXPECT_TRUE(fails_with(load(watched), "not enough memory"));
    EXPECT_TRUE(fails_with(load(watched, {.gpu_layers = 4}), "not enough memory"));
    const auto fitted = ElementsAre("watched has blocks 3-4, the output", "cpu has the input, blocks 0-2");
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers}), fitted);
    EXPECT_LT(taken_bytes(0), watch(0).free_bytes);

    watch(0).free_bytes += 5 << 20;
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers}), ElementsAre());
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers, .margins = {5 << 20}}), fitted);

    watch(0).free_bytes = watch(1).free_bytes = 500 << 10;
    EXPECT_THAT(
        parts_of("watched0,watched1", {.gpu_layers = fitted_layers}),
        ElementsAre("watched0 has blocks 2-3", "watched1 has block 4, the output", "cpu has the input, blocks 0-1"));
    watch(0).free_bytes = 0;
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers}),
                ElementsAre("cpu has the input, blocks 0-4, the output"));
}

TEST_F(Placing, TheEmbeddingLeavesFirst) {
    must(load(watched));
    // A sixteenth is kept spare.
    watch(0).free_bytes = (taken_bytes(0) - model.open().find("token_embd.weight")->byte_size() / 2) * 16 / 15;
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers}),
                ElementsAre("watched has blocks 0-4, the output", "cpu has the input"));
}

TEST_F(Placing, ExpertsLeaveBeforeLayersDo) {
    model = with_experts(4);
    watch(0).free_bytes = 2500 << 10;
    EXPECT_THAT(parts_of(watched, {.gpu_layers = fitted_layers, .hot_experts = 0}),
                ElementsAre("watched has blocks 0-3, the output", "cpu has the input, parts of blocks 0-2"));
    EXPECT_LT(taken_bytes(0), watch(0).free_bytes);
    EXPECT_TRUE(fails_with(load(watched, {.cpu_expert_layers = 2}), "not enough memory"));
}

TEST_F(Placing, LayersLeaveBeforeTheContextGetsShort) {
    model.set("context_length", 100'000);
    options.context_tokens = 0;
    watch(0).free_bytes = 4 << 20;
    EXPECT_LT(must(load(watched))->options().context_tokens, 4096);
    const auto context = must(load(watched, {.gpu_layers = fitted_layers}));
    EXPECT_GE(context->options().context_tokens, 4096);
    EXPECT_EQ(context->devices().size(), 2);
}

TEST_F(Placing, FurtherGpusJoinOnlyWhenTheFirstIsFull) {
    static bool are_present = false;
    const auto count = []() -> Result<int> { return are_present ? Result<int>(2) : fail("there are none"); };
    register_backend({"twin", INT32_MAX, count, [](int index, const DeviceOptions& given) {
                          return open_device(fmt::format("watched{}", index), given);
                      }});
    are_present = true;
    const std::shared_ptr<void> removal(nullptr, [](void*) { are_present = false; });
    EXPECT_THAT(parts_of("", {}), ElementsAre());
    EXPECT_THAT(parts_of("", {.margins = {1, 1}}), ElementsAre());
    EXPECT_TRUE(fails_with(load("", {.margins = {1, 1, 1}}), "--fit-target has 3 values, for 2 device(s)"));
    EXPECT_EQ(taken_bytes(1), 0);
    const auto halves = ElementsAre("twin has the input, blocks 0-2", "twin1 has blocks 3-4, the output");
    EXPECT_THAT(parts_of("", {.shares = {1, 1}}), halves);
    watch(0).free_bytes = watch(1).free_bytes = 900 << 10;
    EXPECT_THAT(parts_of("", {}), halves);
    EXPECT_THAT(parts_of("", {.margins = {1, 1}}), halves);
    EXPECT_TRUE(fails_with(load("", {.split_mode = SplitMode::none}), "not enough memory"));
}

}  // namespace
}  // namespace skiff::test
