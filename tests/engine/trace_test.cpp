#include "engine/trace.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>

#include "engine/tiny_model.h"
#include "graph/passes.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

Result<TracedModel> trace(const TinyModel& model, CacheFormats formats = {}) {
    return trace_file(model.open(), formats);
}

// The ops that need a kernel on a device that claims every fusion.
std::vector<std::string_view> fused_ops(const TinyModel& model, CacheFormats formats = {}) {
    Graph graph = must(trace(model, formats)).model.graph;
    fuse(graph, [](const Node&) { return true; });
    std::vector<std::string_view> names;
    for (const Node& node : graph.nodes())
        if (!node.as<op::View>()) names.push_back(op_name(node.op));
    return names;
}

TEST(Trace, ABlockFusesIntoSixKernels) {
    for (const char* family : {"llama", "qwen3"}) {
        for (const Format format : {Format::f16, Format::q4_0}) {
            TinyModel model({.family = family, .key_size = 80});
            model.add("blk.1.attn_k.bias", {160});
            EXPECT_THAT(fused_ops(model, {format, format}),
                        ElementsAre("gather", "matmul", "prepare_attention", "attention", "matmul", "matmul", "matmul",
                                    "matmul", "prepare_attention", "attention", "matmul", "gather", "matmul", "matmul",
                                    "matmul"))
                << family << " with " << info(format).name;
        }
    }
}

TEST(Trace, Gpt2FusesItsBiasesAndNorms) {
    EXPECT_THAT(fused_ops(TinyModel({.family = "gpt2", .blocks = 1}), {Format::q8_0, Format::q8_0}),
                ElementsAre("gather", "gather", "elementwise", "matmul", "prepare_attention", "attention", "matmul",
                            "gather", "matmul", "matmul", "matmul"));
}

TEST(Trace, OnlyQuantizedHeadsAreRotated) {
    const auto rotations = [](int64_t size, CacheFormats formats) {
        const TracedModel traced = must(trace(TinyModel({.key_size = size, .value_size = size, .blocks = 1}), formats));
        std::string text;
        for (const Node& node : traced.model.graph.nodes())
            if (const auto* rotation = node.as<op::Hadamard>())
                text += fmt::format("{}/{} ", rotation->width, rotation->block);
        return text;
    };
    EXPECT_EQ(rotations(64, {Format::f16, Format::bf16}), "");
    EXPECT_EQ(rotations(72, {Format::q8_0, Format::f16}), "96/32 96/32 ");
    EXPECT_EQ(rotations(100, {Format::f16, Format::q4_0}), "128/128 100/128 ");
    EXPECT_EQ(rotations(192, {Format::q4_0, Format::f16}), "192/64 192/64 ");
    EXPECT_EQ(rotations(512, {Format::q4_0, Format::f16}), "512/128 512/128 ");
}

struct Turning {
    float magnitude = 0;
    std::vector<float> frequencies;
};

Turning turning_of(const TinyModel& model) {
    const ModelGraph traced = must(trace(model)).model;
    Turning turning;
    for (const Node& node : traced.graph.nodes())
        if (const auto* rope = node.as<op::Rope>()) turning.magnitude = rope->magnitude;
    for (size_t i = 0; i < traced.sources.size(); i++) {
        if (traced.graph.inputs()[i].name != "rope_frequencies") continue;
        const SharedBytes table = must(std::get<WeightLoader>(traced.sources[i])());
        turning.frequencies.resize(table.bytes.size() / sizeof(float));
        std::memcpy(turning.frequencies.data(), table.bytes.data(), table.bytes.size());
    }
    return turning;
}

TEST(Trace, RopeFollowsTheSettings) {
    TinyModel model({.blocks = 1});
    const auto expect = [&](const std::vector<float>& frequencies, float magnitude) {
        const Turning turning = turning_of(model);
        EXPECT_THAT(turning.frequencies, Pointwise(FloatNear(1e-7f), frequencies));
        EXPECT_NEAR(turning.magnitude, magnitude, 1e-6);
    };
    model.set("rope.dimension_count", 8);
    expect({1, 0.1f, 0.01f, 0.001f}, 1);
    model.set("rope.scale_linear", 2.0f);
    expect({0.5f, 0.05f, 0.005f, 0.0005f}, 1);
    model.set("rope.scaling.factor", 4.0f);
    expect({0.25f, 0.025f, 0.0025f, 0.00025f}, 1);
    // Over 256 positions the ramp runs from pair 0 to pair 2.
    model.set("rope.scaling.type", "yarn").set("rope.scaling.original_context_length", 256);
    expect({1, 0.0625f, 0.0025f, 0.00025f}, 1 + 0.1f * std::log(4.0f));
    model.set("rope.scaling.yarn_attn_factor", 1.5f);
    expect({1, 0.0625f, 0.0025f, 0.00025f}, 1.5f);
    model.set("rope.scaling.type", "none").set("rope.freq_base", 16.0f).add("rope_freqs.weight", {4}, {1, 2, 1, 10});
    expect({1, 0.25f, 0.25f, 0.0125f}, 1);
}

TEST(Trace, BadTensorsAreNamed) {
    EXPECT_TRUE(fails_with(trace(TinyModel().remove("blk.1.ffn_up.weight")), "tensor blk.1.ffn_up.weight is missing"));
    EXPECT_TRUE(fails_with(trace(TinyModel().remove("token_embd.weight")), "tensor token_embd.weight is missing"));
    EXPECT_TRUE(fails_with(trace(TinyModel({.family = "gpt2"}).remove("blk.0.ffn_up.bias")), "ffn_up.bias is missing"));
    EXPECT_TRUE(fails_with(trace(TinyModel().add("token_embd.weight", {64})), "shape [64], which is not a matrix"));
    EXPECT_TRUE(fails_with(trace(TinyModel().add("blk.0.ffn_up.weight", {64, 96})),
                           "blk.0.ffn_up.weight has shape [64, 96], but the model's settings need [96, 64]"));
    EXPECT_TRUE(fails_with(trace(TinyModel().add("rope_freqs.weight", {3})), "rope_freqs.weight has shape [3]"));
    EXPECT_TRUE(fails_with(trace(TinyModel().add("blk.0.odd.weight", {4})), "tensor blk.0.odd.weight has no use"));
    EXPECT_TRUE(fails_with(trace(TinyModel().set("block_count", 1)), "tensor blk.1.attn_norm.weight has no use"));
    EXPECT_TRUE(fails_with(trace(TinyModel().add("output_norm.weight", {64}, find_format("i16")->format)),
                           "output_norm.weight has type i16, which Skiff cannot decode"));
    TinyModel narrow({.key_size = 4, .value_size = 4, .blocks = 1});
    narrow.set("embedding_length", 1).add("token_embd.weight", {260, 1}).add("blk.0.attn_norm.weight", {1});
    EXPECT_TRUE(fails_with(trace(narrow.add("blk.0.attn_qkv.weight", {32}, Format::q8_0)), "do not divide rows of 1"));
    TinyModel empty;
    empty.tensors.clear();
    EXPECT_TRUE(fails_with(trace(empty), "no tensors"));
}

TEST(Trace, BadSettingsAreNamed) {
    const auto with = [](const char* key, auto value) { return trace(TinyModel({.blocks = 1}).set(key, value)); };
    EXPECT_TRUE(fails_with(with("block_count", 50'000'000), "blk.1.attn_norm.weight is missing"));
    EXPECT_TRUE(fails_with(with("block_count", "two"), "llama.block_count"));
    EXPECT_TRUE(fails_with(with("vocab_size", 300), "token_embd.weight has shape [260, 64]"));
    EXPECT_TRUE(fails_with(with("attention.head_count_kv", 3), "head_count_kv is 3, which does not divide the 4"));
    EXPECT_TRUE(fails_with(with("attention.key_length", 600), "head size 600 is above the limit of 576"));
    EXPECT_TRUE(fails_with(with("attention.layer_norm_rms_epsilon", NAN), "layer_norm_rms_epsilon is nan"));
    EXPECT_TRUE(fails_with(with("attention.causal", false), "only causal"));
    EXPECT_TRUE(fails_with(with("rope.dimension_count", 34), "dimension_count is 34, more than the head size of 32"));
    EXPECT_TRUE(fails_with(with("rope.dimension_count", 7), "rope cannot turn 7"));
    EXPECT_TRUE(fails_with(with("rope.freq_base", 0.0f), "rope base 0"));
    EXPECT_TRUE(fails_with(with("rope.scaling.type", "odd"), "rope.scaling.type is 'odd'"));
    EXPECT_TRUE(fails_with(with("expert_count", 8), "expert_used_count"));
    EXPECT_TRUE(fails_with(with("expert_count", 1025), "expert_count is 1025, above the limit of 1024"));
    for (const char* key : {"context_length", "embedding_length", "feed_forward_length", "block_count", "vocab_size",
                            "attention.head_count", "attention.head_count_kv", "attention.key_length",
                            "attention.value_length", "rope.dimension_count"})
        for (const int64_t size : {int64_t{-1}, int64_t{0}, int64_t{UINT32_MAX}, INT64_MAX})
            EXPECT_TRUE(fails_with(with(key, size), fmt::format("llama.{} is {}", key, size)));

    TinyModel other;
    other.metadata.set("general.architecture", "qwen2");
    EXPECT_TRUE(fails_with(trace(other), "qwen2.context_length"));
    other.metadata.set("general.architecture", "odd");
    EXPECT_TRUE(fails_with(trace(other), "unknown model family 'odd'"));
}

}  // namespace
}  // namespace skiff::test
