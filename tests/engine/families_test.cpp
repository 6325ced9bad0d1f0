// What the fixtures of the families show beyond their logits, and the variants that real files have.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "backends/builtin.h"
#include "base/files.h"
#include "device/registry.h"
#include "engine/fixtures.h"
#include "engine/trace.h"
#include "graph/passes.h"

namespace skiff::test {
namespace {

class DenseFamilies : public OnEachDevice {
protected:
    void SetUp() override {
        SKIP_WITHOUT_SHARED("conformance/models");
        OnEachDevice::SetUp();
    }

    Logits run(const TinyModel& model, const ContextOptions& options = {}) const {
        return logits_alone(*load(model.open(), options), fixture_tokens(30, 1));
    }
};

// Experts are left out: rounding may change which of them a token gets.
TEST_P(DenseFamilies, RunInBatchesAndOnAQuantizedCache) {
    for (const char* name : {"phi3", "gemma3", "gemma4", "minicpm3"}) {
        const TinyModel model = fixture(name);
        const auto context = load(model.open(), {.sequences = 2});
        const std::vector<Token> first = fixture_tokens(70, 1), second = fixture_tokens(21, 2);
        const std::vector<Chunk> chunks = {{context->create_sequence(), first, 70},
                                           {context->create_sequence(), second, 21}};
        std::vector<Logits> logits(chunks.size());
        must(context->evaluate(chunks, [&](size_t chunk, std::span<float> row) -> Status {
            logits[chunk].insert(logits[chunk].end(), row.begin(), row.end());
            return {};
        }));
        EXPECT_LT(distance(logits[0], logits_alone(*context, first)), batching_tolerance) << name;
        EXPECT_LT(distance(logits[1], logits_alone(*context, second)), batching_tolerance) << name;
        EXPECT_LT(distance(run(model, {.key_format = Format::q8_0, .value_format = Format::q8_0}), run(model)), 0.05)
            << name;
    }
}

TEST_P(DenseFamilies, TheContextChoosesTheRopeFactors) {
    const TinyModel both = fixture("phi3");
    for (const auto& [name, context] : {std::pair("rope_factors_short.weight", 32), {"rope_factors_long.weight", 33}}) {
        TinyModel single = both;
        single.remove("rope_factors_short.weight").remove("rope_factors_long.weight");
        single.add("rope_freqs.weight", {12}, both.values(name));
        EXPECT_LT(distance(run(both, {.context_tokens = context}), run(single)), batching_tolerance) << name;
    }
    EXPECT_GT(distance(run(both, {.context_tokens = 32}), run(both, {.context_tokens = 33})), 0.05);
}

TEST_P(DenseFamilies, ASavedStateNeedsTheSameRopeFactors) {
    const TemporaryFolder folder;
    const ModelFile file = fixture("phi3").open();
    const auto context = load(file, {.context_tokens = 64});
    const SequenceId sequence = context->create_sequence();
    append(*context, sequence, fixture_tokens(10, 1));
    must(context->save_state(sequence, folder / "state"));
    EXPECT_TRUE(load(file, {.context_tokens = 33})->restore_state(folder / "state"));
    EXPECT_TRUE(fails_with(load(file, {.context_tokens = 32})->restore_state(folder / "state"), "rope factors change"));
}

TEST_P(DenseFamilies, ALatentIsAllThatIsCached) {
    const TracedModel traced = must(trace_file(fixture("minicpm3").open(), {}));
    const auto is_plane = [](const InputSource& source) { return std::holds_alternative<PageSource>(source); };
    ASSERT_EQ(std::ranges::count_if(traced.model.sources, is_plane), 3);
    const auto first = std::ranges::find_if(traced.model.sources, is_plane) - traced.model.sources.begin();
    EXPECT_EQ(to_string(traced.model.graph.inputs()[first].value.type), "f16[1, 1, 64, 64]");
}

TEST_P(DenseFamilies, AQuantizedJoinedMatrixIsTransposed) {
    const TinyModel plain = fixture("minicpm3");
    TinyModel quantized = plain;
    quantized.add("blk.1.attn_kv_b.weight", {256, 32}, plain.values("blk.1.attn_kv_b.weight"), Format::q8_0);
    EXPECT_LT(distance(run(quantized), run(plain)), 0.01);
}

TEST_P(DenseFamilies, GemmaCachesOnlyWindowsAndSharesTheLastOnes) {
    const TracedModel traced = must(trace_file(fixture("gemma4").open(), {}));
    std::vector<int64_t> windows;
    for (const InputSource& source : traced.model.sources)
        if (const auto* plane = std::get_if<PageSource>(&source))
            windows.push_back(traced.model.groups[plane->group].window);
    EXPECT_EQ(windows, (std::vector<int64_t>{16, 16, 16, 16, 0, 0}));
}

TEST_P(DenseFamilies, GptOssTakesItsSlidingLayersFromTheFile) {
    const auto with = [&](const std::string& key, const auto& value) {
        TinyModel model = fixture("gpt-oss");
        model.metadata.set("gpt-oss." + key, value);
        return run(model);
    };
    const Logits usual = run(fixture("gpt-oss"));
    EXPECT_EQ(with("attention.sliding_window_pattern", 2), usual);
    EXPECT_LT(distance(with("attention.sliding_window_pattern", 1), with("attention.sliding_window", 30)),
              batching_tolerance);
    EXPECT_GT(distance(with("attention.sliding_window_pattern", 1), usual), 0.05);
    EXPECT_GT(distance(with("rope.freq_base_swa", 5.0f), usual), 0.05);
}

TEST_P(DenseFamilies, BlocksThatPredictFurtherTokensAreIgnored) {
    const TinyModel plain = fixture("deepseek2");
    TinyModel longer = plain;
    longer.metadata.set("deepseek2.block_count", 4);
    longer.metadata.set("deepseek2.nextn_predict_layers", 1);
    longer.add("blk.3.nextn.enorm.weight", {64}).add("blk.3.attn_norm.weight", {64});
    EXPECT_EQ(run(longer), run(plain));
}

// Ministral 3's GGUF files say with a log multiplier what its folders say with mscale_all_dim.
TEST_P(DenseFamilies, MistralsLogMultiplierCancelsYarnsMagnitude) {
    const auto with = [](const std::string& key) {
        TinyModel model({.family = "mistral3"});
        model.set("rope.scaling.type", "yarn").set("rope.scaling.factor", 16.0f).set(key, 1.0f);
        return model;
    };
    const Logits cancelled = run(with("rope.scaling.yarn_log_multiplier"));
    EXPECT_LT(distance(cancelled, run(with("rope.scaling.yarn_attn_factor"))), batching_tolerance);
    EXPECT_GT(distance(cancelled, run(with("rope.scaling.attn_factor"))), 0.05);
}

TEST_P(DenseFamilies, NameWhatIsWrong) {
    const auto with = [](const std::string& name, const std::string& key, const auto& value) {
        TinyModel model = fixture(name);
        model.metadata.set(name + "." + key, value);
        return trace_file(model.open(), {});
    };
    EXPECT_TRUE(fails_with(with("minicpm3", "rope.dimension_count", 96), "leaves nothing of a key"));
    EXPECT_TRUE(fails_with(with("minicpm3", "attention.kv_lora_rank", 600), "above the limit"));
    EXPECT_TRUE(fails_with(with("gemma4", "attention.shared_kv_layers", 3), "leaves block 2 no cache"));
    EXPECT_TRUE(fails_with(with("gemma4", "rope.dimension_count_swa", 64), "more than the head size"));
    EXPECT_TRUE(fails_with(with("deepseek2", "nextn_predict_layers", 3), "too many for 3 blocks"));
}

RUN_ON_EACH_DEVICE(DenseFamilies);

class RecurrentFamilies : public DenseFamilies {};

TEST_P(RecurrentFamilies, APromptSharesAStepWithGeneration) {
    for (const char* name : {"mamba", "mamba2", "qwen35"}) {
        const auto context = load(fixture(name).open(), {.sequences = 3});
        const std::array tokens = {fixture_tokens(41, 1), fixture_tokens(70, 2), fixture_tokens(3, 3)};
        const std::array<size_t, 3> earlier = {40, 2, 0};
        std::vector<Chunk> chunks;
        for (size_t i = 0; i < tokens.size(); i++) {
            chunks.push_back({context->create_sequence(), std::span(tokens[i]).subspan(earlier[i]), 1});
            append(*context, chunks[i].sequence, std::span(tokens[i]).first(earlier[i]));
        }
        std::vector<Logits> logits(chunks.size());
        must(context->evaluate(chunks, [&](size_t chunk, std::span<float> row) -> Status {
            logits[chunk].assign(row.begin(), row.end());
            return {};
        }));
        for (size_t i = 0; i < tokens.size(); i++) {
            context->free(chunks[i].sequence);
            EXPECT_LT(distance(logits[i], logits_alone(*context, tokens[i], 1)), batching_tolerance) << name;
        }
    }
}

TEST_P(RecurrentFamilies, AListMayNameTheRecurrentBlocks) {
    const TinyModel plain = fixture("qwen35");
    TinyModel listed = plain;
    listed.metadata.set("qwen35.full_attention_interval", 2);
    listed.metadata.set("qwen35.attention.recurrent_layers", std::vector<uint8_t>{1, 1, 1, 0});
    EXPECT_EQ(run(listed), run(plain));
}

TEST_P(RecurrentFamilies, TheTwoGatesMayDifferInType) {
    const TinyModel plain = fixture("qwen35");
    TinyModel mixed = plain;
    mixed.add("blk.0.ssm_beta.weight", {4, 64}, plain.values("blk.0.ssm_beta.weight"), Format::f32);
    EXPECT_LT(distance(run(mixed), run(plain)), batching_tolerance);
}

TEST_P(RecurrentFamilies, GatedAttentionMayHaveOneMatrix) {
    const TinyModel plain = fixture("qwen35");
    TinyModel joined = plain;
    std::vector<float> rows;
    for (const char* name : {"blk.3.attn_q.weight", "blk.3.attn_k.weight", "blk.3.attn_v.weight"}) {
        std::ranges::copy(plain.values(name), std::back_inserter(rows));
        joined.remove(name);
    }
    EXPECT_TRUE(fails_with(trace_file(joined.open(), {}), "blk.3.attn_q.weight is missing"));
    joined.add("blk.3.attn_qkv.weight", {std::ssize(rows) / 64, 64}, rows, Format::f16);
    EXPECT_LT(distance(run(joined), run(plain)), batching_tolerance);
}

TEST_P(RecurrentFamilies, NameWhatIsWrong) {
    const auto with = [](const std::string& name, const std::string& key, const auto& value) {
        TinyModel model = fixture(name);
        model.metadata.set(name + "." + key, value);
        return trace_file(model.open(), {});
    };
    EXPECT_TRUE(fails_with(with("mamba", "ssm.conv_kernel", 17), "not from 2 to 16"));
    EXPECT_TRUE(fails_with(with("mamba", "ssm.state_size", 1 << 26), "blk.0.ssm_x.weight has shape"));
    EXPECT_TRUE(fails_with(with("mamba2", "ssm.time_step_rank", 7), "does not divide the inner size"));
    EXPECT_TRUE(fails_with(with("qwen3next", "ssm.group_count", 3), "does not divide the 4 heads"));
    EXPECT_TRUE(fails_with(with("qwen35moe", "full_attention_interval", 0), "full_attention_interval is 0"));
    EXPECT_TRUE(fails_with(with("qwen35", "attention.recurrent_layers", std::vector{1, 1}), "none for block 2"));
}

RUN_ON_EACH_DEVICE(RecurrentFamilies);

class SparseFamilies : public DenseFamilies {
protected:
    static constexpr std::array names = {"deepseek32", "glm-dsa", "deepseek4", "qwen4exp", "qwen4exp-blocks"};

    // Unlike random ones, these keep clear of near ties in routers and indexers.
    static std::vector<Token> steady_tokens(const std::string& name) {
        return nlohmann::json::parse(must(read_file(shared_path("conformance/models/" + name + ".json"))))["tokens"];
    }

    // Changes that touch only some rows are left out.
    static double median_row_distance(const Logits& got, const Logits& wanted, size_t rows) {
        const size_t width = wanted.size() / rows;
        std::vector<double> distances(rows);
        for (size_t row = 0; row < rows; row++)
            distances[row] = distance({&got[row * width], width}, {&wanted[row * width], width});
        std::ranges::sort(distances);
        return distances[rows / 2];
    }

    // Nothing is left to choose, so that rounding cannot change a choice of keys.
    static TinyModel choosing_all(const std::string& name) {
        TinyModel model = fixture(name);
        model.metadata.set(must(model.metadata.get_string("general.architecture")) + ".attention.indexer.top_k", 160);
        return model;
    }
};

TEST_P(SparseFamilies, SequencesOfUnlikeLengthsShareAStep) {
    for (const char* name : names) {
        const auto context = load(fixture(name).open(), {.sequences = 3});
        const std::vector<Token> tokens = steady_tokens(name);
        const std::array<size_t, 3> earlier = {tokens.size() - 2, 5, 0}, added = {1, 38, 3};
        std::vector<Chunk> chunks;
        for (size_t i = 0; i < added.size(); i++) {
            chunks.push_back({context->create_sequence(), std::span(tokens).subspan(earlier[i], added[i]), 1});
            append(*context, chunks[i].sequence, std::span(tokens).first(earlier[i]));
        }
        std::vector<Logits> logits(chunks.size());
        must(context->evaluate(chunks, [&](size_t chunk, std::span<float> row) -> Status {
            logits[chunk].assign(row.begin(), row.end());
            return {};
        }));
        for (size_t i = 0; i < added.size(); i++) {
            context->free(chunks[i].sequence);
            const Logits alone = logits_alone(*context, std::span(tokens).first(earlier[i] + added[i]), 1);
            EXPECT_LT(distance(logits[i], alone), batching_tolerance) << name << ", sequence " << i;
        }
    }
}

TEST_P(SparseFamilies, ReadEveryCacheType) {
    using enum Format;
    for (const char* name : {"deepseek32", "deepseek4", "qwen4exp-blocks"}) {
        const ModelFile file = choosing_all(name).open();
        const std::vector<Token> tokens = fixture_tokens(40, 1);
        const Logits wanted = logits_alone(*load(file), tokens);
        for (const auto& [keys, values, limit] :
             {std::tuple(bf16, q8_0, 0.02), {q8_0, bf16, 0.03}, {q4_0, q4_0, 0.4}}) {
            const Logits got = logits_alone(*load(file, {.key_format = keys, .value_format = values}), tokens);
            EXPECT_LT(median_row_distance(got, wanted, tokens.size()), limit) << name << ", " << info(keys).name;
        }
    }
}

// The first block's choice is the only one that rounding can reach before it changes any other.
TEST_P(SparseFamilies, AQuantizedIndexerMostlyChoosesTheSameKeys) {
    TinyModel model = fixture("deepseek32");
    model.metadata.set("deepseek32.nextn_predict_layers", 2);
    const std::vector<Token> tokens = steady_tokens("deepseek32");
    const Logits got = logits_alone(*load(model.open(), {.key_format = Format::q8_0}), tokens);
    EXPECT_LT(median_row_distance(got, logits_alone(*load(model.open()), tokens), tokens.size()), 0.02);
}

TEST_P(SparseFamilies, ChoosingAllKeysIsDenseAttention) {
    TinyModel dense = fixture("qwen4exp-blocks");
    dense.metadata.set("qwen4exp.attention.compress_ratios", std::vector{0, 0});
    EXPECT_LT(median_row_distance(run(choosing_all("qwen4exp-blocks")), run(dense), 30), batching_tolerance);
}

TEST_P(SparseFamilies, EarlyFilesOfGlmShareChoicesByTheirContext) {
    TinyModel listed = fixture("deepseek32"), early = listed;
    early.metadata = {};
    for (const auto& [key, value] : listed.metadata.entries())
        early.metadata.set(key.starts_with("deepseek32") ? "glm-dsa" + key.substr(10) : key, value);
    early.metadata.set("general.architecture", "glm-dsa");
    early.metadata.set("glm-dsa.block_count", 4);
    for (StoredTensor tensor : listed.tensors)
        if (tensor.name.starts_with("blk.2.")) {
            tensor.name[4] = '3';
            early.tensors.push_back(tensor);
        }
    const auto indexers = [&](int context) {
        early.metadata.set("glm-dsa.context_length", context);
        return std::ranges::count_if(must(trace_file(early.open(), {})).model.graph.nodes(),
                                     [](const Node& node) { return node.as<op::Indexer>() != nullptr; });
    };
    EXPECT_EQ(indexers(202752), 4);
    EXPECT_EQ(indexers(1 << 20), 3);
}

TEST_P(SparseFamilies, AStatedPredictionBlockMayBeMissing) {
    const TinyModel plain = fixture("deepseek4");
    TinyModel early = plain;
    early.metadata.set("deepseek4.nextn_predict_layers", 1);
    EXPECT_EQ(run(early), run(plain));
}

TEST_P(SparseFamilies, ProjectionsOfOneInputMayBeJoined) {
    const TinyModel plain = fixture("qwen4exp-blocks");
    TinyModel joined = plain;
    const auto join = [&](const std::string& name, const std::string& first, const std::string& second, int64_t width) {
        std::vector<float> values = plain.values(first + ".weight");
        std::ranges::copy(plain.values(second + ".weight"), std::back_inserter(values));
        joined.remove(first + ".weight").remove(second + ".weight");
        joined.add(name + ".weight", {std::ssize(values) / width, width}, values, Format::f16);
    };
    join("blk.0.attn_qkv_gate", "blk.0.attn_qkv", "blk.0.attn_gate", 64);
    join("blk.0.ssm_beta_alpha", "blk.0.ssm_beta", "blk.0.ssm_alpha", 64);
    join("blk.1.hc_ffn_down_inject", "blk.1.hc_ffn_down", "blk.1.hc_ffn_inject", 256);
    join("blk.1.indexer.qk_proj", "blk.1.indexer.q_proj", "blk.1.indexer.k_proj", 64);
    EXPECT_EQ(run(joined), run(plain));
    joined.add("blk.0.ssm_beta.weight", {4, 64});
    EXPECT_TRUE(fails_with(trace_file(joined.open(), {}), "ssm_beta_alpha.weight has no use"));
}

TEST_P(SparseFamilies, OnlyTheIndexersTrafficGrowsWithTheContext) {
    const Traffic traffic = load(fixture("deepseek32").open())->traffic();
    constexpr int64_t blocks = 3, chosen = 12, latent_bytes = 96 * 2, index_bytes = 64 * 2;
    EXPECT_EQ(traffic.sequence_bytes(1000), blocks * (chosen * latent_bytes + 1000 * index_bytes));
}

TEST_P(SparseFamilies, NameWhatIsWrong) {
    const auto with = [](const std::string& name, const std::string& key, const auto& value) {
        TinyModel model = fixture(name);
        model.metadata.set(name + "." + key, value);
        return trace_file(model.open(), {});
    };
    EXPECT_TRUE(fails_with(with("deepseek32", "attention.indexer.head_count", 65), "above the limit of 64"));
    EXPECT_TRUE(fails_with(with("glm-dsa", "attention.indexer.types", std::vector{0, 1, 1}), "first block no indexer"));
    EXPECT_TRUE(fails_with(with("deepseek4", "attention.compress_ratios", std::vector{0, 4}), "none for block 2"));
    EXPECT_TRUE(fails_with(with("deepseek4", "attention.output_group_count", 3), "does not divide the 4 heads"));
    EXPECT_TRUE(fails_with(with("deepseek4", "hash_layer_count", 2), "blk.1.ffn_gate_tid2eid.weight is missing"));
    EXPECT_TRUE(fails_with(with("deepseek4", "hyper_connection.count", 9), "above the limit of 8"));
    EXPECT_TRUE(fails_with(with("qwen4exp", "attention.compress_ratios", 5), "not whole runs of 5"));
    EXPECT_TRUE(fails_with(with("qwen4exp", "ple.layers", std::vector{4}), "one of the 4 blocks"));
    EXPECT_TRUE(fails_with(with("qwen4exp", "ple.ngram_size", 1), "below 2"));
    EXPECT_TRUE(fails_with(with("qwen4exp", "ple.head_offsets", std::vector{0}), "has 1 values, but needs 4"));
    EXPECT_TRUE(fails_with(with("qwen4exp", "ple.head_vocab_sizes", std::vector{1, 1, 1, 138}), "number of rows"));
}

RUN_ON_EACH_DEVICE(SparseFamilies);

// Each block has three branches, and the last of them also takes the block's scale.
TEST(GemmaTrace, EachBranchEndsInOneFusedKernel) {
    SKIP_WITHOUT_SHARED("conformance/models");
    register_builtin_backends();
    const TinyModel model = fixture("gemma4");
    const int64_t blocks = must(model.metadata.get_int("gemma4.block_count"));
    for (const char* name : {"cpu", "interpreter"}) {
        const auto device = must(open_device(name, {}));
        Graph graph = must(trace_file(model.open(), {})).model.graph;
        const Bounds bounds = {};
        fuse(graph, [&](const Node& node) { return device->select(node, bounds).has_value(); });
        int64_t chains = 0, scaled = 0;
        for (const Node& node : graph.nodes()) {
            if (!node.as<op::ResidualNorm>()) continue;
            chains++;
            scaled += node.inputs[op::ResidualNorm::scale] ? 1 : 0;
        }
        EXPECT_EQ(chains, 3 * blocks) << name;
        EXPECT_EQ(scaled, blocks) << name;
    }
}

}  // namespace
}  // namespace skiff::test
