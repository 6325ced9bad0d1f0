// Each way that a file can state a mixture, held to a simpler model that must give the same logits.
#include <gmock/gmock.h>

#include "engine/tiny_model.h"
#include "engine/trace.h"
#include "gguf/writer.h"
#include "graph/passes.h"

namespace skiff::test {
namespace {

constexpr int64_t experts = 4, width = TinyShape::width, hidden = TinyShape::hidden_width;
const std::string block = "blk.0.";

std::vector<int64_t> shape_of(std::string_view projection) {
    return projection == "ffn_down" ? std::vector{width, hidden} : std::vector{hidden, width};
}

TinyModel dense(int64_t blocks = 1) { return TinyModel({.blocks = blocks}); }

// The first block's network gives way to random experts.
TinyModel mixture(int64_t blocks = 1) {
    TinyModel model = dense(blocks);
    model.set("expert_count", experts).set("expert_used_count", 2).add(block + "ffn_gate_inp.weight", {experts, width});
    for (const char* projection : {"ffn_gate", "ffn_up", "ffn_down"}) {
        const std::vector<int64_t> shape = shape_of(projection);
        model.remove(block + projection + ".weight")
            .add(block + projection + "_exps.weight", {experts, shape[0], shape[1]});
    }
    return model;
}

// Makes the last two experts copies of the dense network.
TinyModel mixture_ending_in_dense(int64_t blocks = 1) {
    TinyModel model = mixture(blocks);
    for (const char* projection : {"ffn_gate", "ffn_up", "ffn_down"}) {
        const std::string name = block + projection + "_exps.weight";
        std::vector<float> all = model.values(name);
        const std::vector<float> one = dense(blocks).values(block + projection + ".weight");
        for (const int64_t expert : {2, 3}) std::ranges::copy(one, all.begin() + expert * std::ssize(one));
        model.add(name, {experts, shape_of(projection)[0], shape_of(projection)[1]}, all);
    }
    return model;
}

// Routed experts that add nothing, and the dense network as a shared one.
TinyModel only_shared(float down_factor) {
    TinyModel model = mixture();
    model.set("expert_shared_count", 1);
    model.add(block + "ffn_down_exps.weight", {experts, width, hidden}, std::vector<float>(experts * width * hidden));
    for (const std::string projection : {"ffn_gate", "ffn_up", "ffn_down"}) {
        std::vector<float> values = dense().values(block + projection + ".weight");
        for (float& value : values) value *= projection == "ffn_down" ? down_factor : 1;
        model.add(block + projection + "_shexp.weight", shape_of(projection), values);
    }
    return model;
}

class Experts : public OnEachDevice {
protected:
    double distance_between(const TinyModel& first, const TinyModel& second) const {
        const auto run = [&](const TinyModel& model) {
            const auto context = load(model.open());
            return append(*context, context->create_sequence(), random_tokens(21, 1), 20);
        };
        return distance(run(first), run(second));
    }
};

TEST_P(Experts, ASelectionBiasChoosesButDoesNotWeigh) {
    TinyModel model = mixture_ending_in_dense();
    EXPECT_GT(distance_between(model, dense()), 0.1);
    model.add(block + "exp_probs_b.bias", {experts}, {0, 0, 20, 40});  // beyond any raw logit
    for (const int scoring : {1, 2, 3, 4})
        EXPECT_LT(distance_between(model.set("expert_gating_func", scoring), dense()), batching_tolerance) << scoring;
    EXPECT_GT(distance_between(model.set("expert_weights_scale", 2.5f), dense()), 0.1);
}

TEST_P(Experts, AGroupTakesItsBestExpertAlong) {
    TinyModel model = mixture_ending_in_dense();
    model.add(block + "exp_probs_b.bias", {experts}, {3, 0, 0, 9});
    EXPECT_GT(distance_between(model, dense()), 0.1);
    model.set("expert_group_count", 2).set("expert_group_used_count", 1);
    EXPECT_LT(distance_between(model, dense()), batching_tolerance);
}

TEST_P(Experts, ATableMayNameAnExpertTwice) {
    // The last block has rows only for the outputs, so it cannot have a table.
    TinyModel model = mixture_ending_in_dense(2);
    model.tensors.push_back(
        tensor_from_bytes({block + "ffn_gate_tid2eid.weight", Format::i32, {TinyShape::vocabulary, 2}},
                          SharedBytes::adopt(std::vector<int32_t>(2 * TinyShape::vocabulary, 3))));
    EXPECT_LT(distance_between(model, dense(2)), batching_tolerance);
}

TEST_P(Experts, SharedOnesMeetEveryToken) {
    EXPECT_LT(distance_between(only_shared(1), dense()), batching_tolerance);
    // A gate of zeros passes half.
    const TinyModel gated = only_shared(2).add(block + "ffn_gate_inp_shexp.weight", {width}, std::vector<float>(width));
    EXPECT_LT(distance_between(gated, dense()), batching_tolerance);
}

TEST_P(Experts, GateAndUpMayBeJoined) {
    TinyModel apart = mixture();
    apart.add(block + "ffn_gate_exps.bias", {experts, hidden}).add(block + "ffn_up_exps.bias", {experts, hidden});
    TinyModel joined = apart;
    for (const std::string kind : {".weight", ".bias"}) {
        std::vector<float> values;
        const int64_t columns = kind == ".weight" ? width : 1;
        for (int64_t expert = 0; expert < experts; expert++) {
            for (const char* part : {"ffn_gate_exps", "ffn_up_exps"}) {
                const std::string name = fmt::format("{}{}{}", block, part, kind);
                const std::vector<float> all = apart.values(name);
                std::copy_n(all.begin() + expert * hidden * columns, hidden * columns, std::back_inserter(values));
                joined.remove(name);
            }
        }
        joined.add(fmt::format("{}ffn_gate_up_exps{}", block, kind), {experts, 2 * hidden, columns}, values);
    }
    EXPECT_EQ(distance_between(joined, apart), 0);
}

TEST_P(Experts, EachMayHaveAScale) {
    const std::vector<float> scales = {0.5f, 2, 1, 3};
    for (const char* projection : {"ffn_gate", "ffn_up", "ffn_down"}) {
        const std::string name = block + projection + "_exps";
        TinyModel folded = mixture(), scaled = mixture();
        std::vector<float> values = folded.values(name + ".weight");
        for (size_t i = 0; i < values.size(); i++) values[i] *= scales[i / (width * hidden)];
        folded.add(name + ".weight", {experts, shape_of(projection)[0], shape_of(projection)[1]}, values);
        scaled.add(name + ".scale", {experts}, scales).add(name + ".input_scale", {experts});
        EXPECT_LT(distance_between(scaled, folded), batching_tolerance) << projection;
    }
}

RUN_ON_EACH_DEVICE(Experts);

TEST(ExpertTrace, AMixtureFusesIntoThreeKernels) {
    Graph graph = must(trace_file(mixture().open(), {})).model.graph;
    fuse(graph, [](const Node&) { return true; });
    std::string names;
    for (const Node& node : graph.nodes()) names += fmt::format("{} ", op_name(node.op));
    EXPECT_THAT(names, testing::EndsWith("gather route expert_matmul expert_matmul matmul "));
}

TEST(ExpertTrace, BadSettingsAreNamed) {
    const auto trace = [](const TinyModel& model) { return trace_file(model.open(), {}); };
    EXPECT_TRUE(fails_with(trace(mixture().set("expert_used_count", 5)), "expert_used_count is 5, more than the 4"));
    EXPECT_TRUE(fails_with(trace(mixture().set("expert_gating_func", 5)), "expert_gating_func is 5"));
    EXPECT_TRUE(fails_with(trace(mixture().set("expert_count", 3)), "ffn_gate_inp.weight has shape"));
    EXPECT_TRUE(fails_with(trace(mixture().set("expert_group_count", 3).set("expert_group_used_count", 1)), "groups"));
    EXPECT_TRUE(fails_with(trace(mixture().set("expert_shared_count", 1)), "ffn_gate_shexp.weight is missing"));
    EXPECT_TRUE(
        fails_with(trace(mixture().add(block + "ffn_gate_tid2eid.weight", {TinyShape::vocabulary, 2})), "not i32"));
}

TEST(ExpertTrace, GptOssHoldsOnlyAWindowInItsSlidingLayers) {
    SKIP_WITHOUT_SHARED("conformance/models");
    const ModelFile file = must(ModelFile::open(shared_path("conformance/models/gpt-oss.gguf")));
    const Paging sliding = {.window = must(file.metadata().get_int("gpt-oss.attention.sliding_window"))};
    EXPECT_THAT(must(trace_file(file, {})).model.groups, testing::ElementsAre(Paging(), sliding));
}

}  // namespace
}  // namespace skiff::test
