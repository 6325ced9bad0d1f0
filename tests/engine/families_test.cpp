// What the fixtures of the dense families show beyond their logits, and the variants that real files have.
#include <algorithm>

#include "engine/tiny_model.h"
#include "engine/trace.h"

namespace skiff::test {
namespace {

// A fixture whose settings and tensors a test may change.
TinyModel fixture(const std::string& name) {
    const ModelFile file = must(ModelFile::open(shared_path("conformance/models/" + name + ".gguf")));
    TinyModel model;
    model.metadata = file.metadata();
    model.tensors.assign(file.tensors().begin(), file.tensors().end());
    return model;
}

std::vector<Token> fixture_tokens(int64_t count, unsigned seed) {
    constexpr Token vocabulary = 160;
    std::vector<Token> tokens = random_tokens(count, seed);
    for (Token& token : tokens) token %= vocabulary;
    return tokens;
}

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
    for (const char* name : {"phi3", "minicpm3"}) {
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

TEST_P(DenseFamilies, NameWhatIsWrong) {
    const auto with = [](const std::string& name, const std::string& key, auto value) {
        TinyModel model = fixture(name);
        model.metadata.set(name + "." + key, value);
        return trace_file(model.open(), {});
    };
    EXPECT_TRUE(fails_with(with("minicpm3", "rope.dimension_count", 96), "leaves nothing of a key"));
    EXPECT_TRUE(fails_with(with("minicpm3", "attention.kv_lora_rank", 600), "above the limit"));
}

RUN_ON_EACH_DEVICE(DenseFamilies);

}  // namespace
}  // namespace skiff::test
