// LoRA adapters, against the same changes merged into the weights.
#include <algorithm>
#include <cmath>

#include "engine/fixtures.h"

namespace skiff::test {
namespace {

using Sizes = std::vector<int64_t>;

class TinyAdapter {
public:
    TinyAdapter(const TinyModel& base, int64_t rank, float alpha, float scale)
        : rank_(rank), scale_(scale), factor_(scale * (alpha != 0 ? alpha / static_cast<float>(rank) : 1)) {
        file.tensors.clear();
        file.metadata = {};
        file.metadata.set("general.architecture", must(base.metadata.get_string("general.architecture")));
        file.metadata.set("general.type", "adapter");
        file.metadata.set("adapter.type", "lora");
        file.metadata.set("adapter.lora.alpha", alpha);
    }

    // Adds random factors for a tensor, and their product to that tensor of `merged`.
    void adapt(const std::string& name, TinyModel& merged) {
        const Sizes shape = std::ranges::find(merged.tensors, name, &StoredTensor::name)->shape;
        const int64_t columns = shape.back(), rows = shape.size() > 1 ? shape.end()[-2] : 1;
        const bool is_table = name.ends_with("token_embd.weight");
        Sizes left_shape = {rows, rank_}, right_shape = is_table ? Sizes{columns, rank_} : Sizes{rank_, columns};
        if (shape.size() == 3)
            for (Sizes* factor : {&left_shape, &right_shape}) factor->insert(factor->begin(), shape[0]);
        const std::string left_name = name + (is_table ? ".lora_a" : ".lora_b");
        const std::string right_name = name + (is_table ? ".lora_b" : ".lora_a");
        file.add(left_name, left_shape).add(right_name, right_shape, Format::f16);
        const std::vector<float> left = file.values(left_name), right = file.values(right_name);
        std::vector<float> values = merged.values(name);
        const float* in_left = left.data();
        for (int64_t row = 0; row < std::ssize(values) / columns; row++) {
            float* out = &values[row * columns];
            for (int64_t i = 0; i < rank_; i++, in_left++) {
                const float* in_right = &right[is_table ? i : (row / rows * rank_ + i) * columns];
                for (int64_t column = 0; column < columns; column++)
                    out[column] += factor_ * *in_left * in_right[is_table ? column * rank_ : column];
            }
        }
        merged.add(name, shape, values);
    }

    Adapter open() const { return {"tiny.gguf", std::make_shared<ModelFile>(file.open()), scale_}; }

    TinyModel file{{.blocks = 0}};

private:
    int64_t rank_;
    float scale_, factor_;
};

// The routers are left out, or rounding could turn their choices.
std::vector<std::string> adaptable_matrices(const TinyModel& model) {
    std::vector<std::string> names;
    for (const StoredTensor& tensor : model.tensors) {
        const auto has = [&](const char* part) { return tensor.name.find(part) != std::string::npos; };
        const bool is_other = has("norm") || has("conv1d") || has("position") || has("_ape") || has("tid2eid") ||
                              has("gate_inp") || has("per_layer_token");
        if (tensor.shape.size() > 1 && tensor.name.ends_with(".weight") && !is_other) names.push_back(tensor.name);
    }
    return names;
}

class AdapterTest : public OnEachDevice {
protected:
    void expect_as_merged(const TinyModel& base, const TinyModel& merged, const std::vector<Adapter>& adapters,
                          double tolerance = batching_tolerance) const {
        const std::vector<Token> tokens = fixture_tokens(5, 1);
        const Logits wanted = logits_alone(*load(merged.open()), tokens);
        const auto adapted = load(base.open(), {.adapters = adapters});
        EXPECT_LT(distance(append(*adapted, adapted->create_sequence(), tokens, 4), wanted), tolerance);
        EXPECT_GT(distance(logits_alone(*load(base.open()), tokens), wanted), 10 * tolerance);
    }

    void expect_two_as_merged(const TinyModel& base, double tolerance = batching_tolerance) const {
        TinyModel merged = base;
        TinyAdapter first(base, 3, 1.5f, 0.6f), second(base, 17, 0, -0.2f);
        const std::vector<std::string> names = adaptable_matrices(base);
        for (size_t i = 0; i < names.size(); i++) {
            first.adapt(names[i], merged);
            if (i % 5 == 0) second.adapt(names[i], merged);
        }
        expect_as_merged(base, merged, {first.open(), second.open()}, tolerance);
    }
};

TEST_P(AdapterTest, AddsUpInEveryKindOfLayer) {
    for (const char* family : {"llama", "mamba2", "qwen35"}) {
        SCOPED_TRACE(family);
        expect_two_as_merged(TinyModel({.family = family}));
    }
}

TEST_P(AdapterTest, ReachesExpertsAndRearrangedWeights) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const char* name : {"gemma4-moe", "minicpm3", "deepseek2", "qwen3next", "deepseek4"}) {
        SCOPED_TRACE(name);
        TinyModel model = fixture(name);
        // A tied output would be merged too.
        const auto table = *std::ranges::find(model.tensors, "token_embd.weight", &StoredTensor::name);
        model.add("output.weight", table.shape, model.values(table.name));
        expect_two_as_merged(model);
    }
}

TEST_P(AdapterTest, LeavesQuantizedWeightsAsTheyAre) {
    TinyModel model;
    for (const StoredTensor& tensor : std::vector(model.tensors))
        if (tensor.shape.size() == 2) model.add(tensor.name, tensor.shape, model.values(tensor.name), Format::q4_0);
    expect_two_as_merged(model, 2e-2);  // they meet activations of eight bits
}

TEST_P(AdapterTest, KeepsTiedEmbeddingsAndOutputApart) {
    TinyModel tied;
    tied.remove("output.weight");
    TinyModel merged = tied;
    merged.add("output.weight", {TinyShape::vocabulary, TinyShape::width}, tied.values("token_embd.weight"));
    TinyAdapter adapter(tied, 2, 0, 0.3f);
    for (const char* name : {"token_embd.weight", "output.weight"}) adapter.adapt(name, merged);
    expect_as_merged(tied, merged, {adapter.open()});
}

TEST_P(AdapterTest, MovesNormsTowardsItsOwn) {
    const std::string name = "output_norm.weight";
    const TinyModel base;
    TinyAdapter adapter(base, 1, 0, 0.5f);
    adapter.file.add(name, {TinyShape::width}, std::vector<float>(TinyShape::width, 3));
    std::vector<float> halfway = base.values(name);
    for (float& value : halfway) value = (value + 3) / 2;
    expect_as_merged(base, TinyModel(base).add(name, {TinyShape::width}, halfway), {adapter.open()});
}

RUN_ON_EACH_DEVICE(AdapterTest);

TEST(Adapters, EscapeTheFactorOfAnNvfp4Matrix) {
    TinyModel base({.blocks = 1}), merged = base;
    const Sizes shape = {TinyShape::vocabulary, TinyShape::width};
    const std::vector<float> zeros(shape[0] * shape[1]);
    base.add("output.weight", shape, zeros, Format::nvfp4).add("output.scale", {1}, std::vector{0.25f});
    TinyAdapter adapter(base, 2, 0, 1);
    adapter.adapt("output.weight", merged.add("output.weight", shape, zeros));
    const auto logits = [](const TinyModel& model, const std::vector<Adapter>& adapters) {
        return logits_alone(*must(Context::load(model.open(), {.device = "cpu", .adapters = adapters})),
                            random_tokens(3, 1));
    };
    EXPECT_LT(distance(logits(base, {adapter.open()}), logits(merged, {})), batching_tolerance);
}

TEST(Adapters, MoveEachPartOfAJoinedBias) {
    const std::string name = "blk.0.attn_qkv.bias";
    TinyModel base({.blocks = 1});
    base.remove("blk.0.attn_q.weight").remove("blk.0.attn_k.weight").remove("blk.0.attn_v.weight");
    base.add("blk.0.attn_qkv.weight", {256, TinyShape::width}).add(name, {256});
    TinyAdapter adapter(base, 1, 0, 1);
    adapter.file.add(name, {256});
    TinyModel merged = base;
    merged.add(name, {256}, adapter.file.values(name));
    const auto logits = [](const TinyModel& model, const std::vector<Adapter>& adapters) {
        return logits_alone(*must(Context::load(model.open(), {.device = "cpu", .adapters = adapters})),
                            random_tokens(3, 1));
    };
    const Logits wanted = logits(merged, {});
    EXPECT_LT(distance(logits(base, {adapter.open()}), wanted), batching_tolerance);
    EXPECT_GT(distance(logits(base, {}), wanted), 2 * batching_tolerance);
}

void expect_only_a_copy_is_taken(const TinyModel& base, const std::string& name) {
    const auto with = [&](const std::vector<float>& values) {
        TinyAdapter adapter(base, 1, 0, 1);
        adapter.file.add(name, {std::ssize(values)}, values);
        return Context::load(base.open(), {.device = "cpu", .adapters = {adapter.open()}});
    };
    std::vector<float> values = base.values(name);
    EXPECT_TRUE(with(values).ok());
    EXPECT_TRUE(fails_with(with({values[0]}), name + " differs from the model's"));
    values.back() += 1;
    EXPECT_TRUE(fails_with(with(values), name + " differs from the model's"));
}

TEST(Adapters, CannotChangeRopeFactors) {
    TinyModel base({.blocks = 1});
    base.add("rope_freqs.weight", {16}, std::vector<float>(16, 2));
    expect_only_a_copy_is_taken(base, "rope_freqs.weight");

    TinyAdapter adapter(base, 2, 0, 1);
    adapter.file.add("rope_freqs.weight.lora_a", {2, 16}).add("rope_freqs.weight.lora_b", {1, 2});
    const ContextOptions options = {.device = "cpu", .adapters = {adapter.open()}};
    EXPECT_TRUE(fails_with(Context::load(base.open(), options), "rope_freqs.weight, which is no matrix"));
}

TEST(Adapters, CannotChangeTheScaleOfAGemma4Router) {
    SKIP_WITHOUT_SHARED("conformance/models");
    expect_only_a_copy_is_taken(fixture("gemma4-moe"), "blk.0.ffn_gate_inp.scale");
}

TEST(Adapters, ThatDoNotFitAreRefused) {
    const TinyModel base({.blocks = 1});
    const ModelFile file = base.open();
    const auto with = [&](const std::function<void(TinyModel&)>& change, float scale = 1) {
        TinyModel merged = base;
        TinyAdapter adapter(base, 2, 0, scale);
        adapter.adapt("blk.0.ffn_up.weight", merged);
        change(adapter.file);
        return Context::load(file, {.device = "cpu", .adapters = {adapter.open()}});
    };
    const auto with_key = [&](const char* key, const char* value) {
        return with([&](TinyModel& adapter) { adapter.metadata.set(key, value); });
    };
    const auto with_tensor = [&](const char* name, const Sizes& shape) {
        return with([&](TinyModel& adapter) { adapter.add(name, shape); });
    };
    EXPECT_TRUE(fails_with(with_key("general.type", "model"), "tiny.gguf: it is not an adapter"));
    EXPECT_TRUE(fails_with(with_key("adapter.type", "control_vector"), "Skiff knows lora"));
    EXPECT_TRUE(fails_with(with_key("general.architecture", "qwen2"), "for a qwen2 model, not for llama"));
    EXPECT_TRUE(fails_with(with_key("adapter.alora.invocation_tokens", "1"), "activated LoRA"));
    EXPECT_TRUE(fails_with(with_tensor("blk.0.ffn_up.weight.lora_a", {3, 64}), "do not fit blk.0.ffn_up.weight"));
    EXPECT_TRUE(fails_with(with_tensor("blk.0.ffn_up.weight.lora_b", {2}), "do not fit"));
    EXPECT_TRUE(fails_with(with_tensor("blk.0.attn_q.weight.lora_b", {128, 2}), "attn_q.weight.lora_a is missing"));
    EXPECT_TRUE(fails_with(with_tensor("output.weight", {260, 64}), "neither a LoRA factor nor a vector"));
    const auto for_more_blocks = [](TinyModel& adapter) {
        adapter.add("blk.1.ffn_up.weight.lora_a", {2, 64}).add("blk.1.ffn_up.weight.lora_b", {96, 2});
    };
    EXPECT_TRUE(fails_with(with(for_more_blocks), "blk.1.ffn_up.weight, which is no matrix"));
    EXPECT_TRUE(fails_with(with([](TinyModel&) {}, 1e9f), "too large at its scale"));
    EXPECT_TRUE(fails_with(with([](TinyModel&) {}, NAN), "not finite"));

    TinyModel padded = base;
    padded.add("blk.0.ffn_down.weight", {64, 96, 1});
    TinyAdapter stacked(base, 2, 0, 1);
    stacked.file.add("blk.0.ffn_down.weight.lora_a", {64, 2, 1}).add("blk.0.ffn_down.weight.lora_b", {64, 96, 2});
    const ContextOptions options = {.device = "cpu", .adapters = {stacked.open()}};
    EXPECT_TRUE(fails_with(Context::load(padded.open(), options), "do not fit blk.0.ffn_down.weight"));
}

}  // namespace
}  // namespace skiff::test
