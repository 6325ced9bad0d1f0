// -sm tensor. The watched devices all run the same plain kernels, so only the order of sums differs.
#include <gmock/gmock.h>

#include <filesystem>

#include "engine/deployment.h"
#include "engine/placing.h"
#include "engine/trace.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* two_devices = "watched0,watched1";
const PlacementOptions by_tensor = {.split_mode = SplitMode::tensor};

class SplittingTensors : public Placing {
protected:
    // A last bit may still send a key or a value to the next f16.
    void expect_close_logits(const std::string& devices, const PlacementOptions& placement) {
        const Logits wanted = sample_logits(*must(load(watched)));
        EXPECT_LT(distance(sample_logits(*must(load(devices, placement))), wanted), 1e-3);
    }

    // Of one token's step on two devices.
    Watch work_of_a_token(bool joins) {
        watch(0).joins = joins;
        const auto context = must(load(two_devices, by_tensor));
        watched_device();
        logits_alone(*context, random_tokens(1, 1));
        return watch(0);
    }
};

TEST_F(SplittingTensors, EveryConformanceModelKeepsItsLogits) {
    SKIP_WITHOUT_SHARED("conformance/models");
    options.context_tokens = 64;
    for (const auto& entry : std::filesystem::directory_iterator(shared_path("conformance/models"))) {
        if (entry.path().extension() != ".gguf") continue;
        SCOPED_TRACE(entry.path().string());
        model = fixture(entry.path().stem());
        for (const bool joins : {false, true}) {
            watch(0).joins = joins;
            expect_close_logits(joins ? two_devices : three_devices, by_tensor);
            EXPECT_THAT(report, testing::HasSubstr("parts of block"));
        }
    }
}

TEST_F(SplittingTensors, TheLogitsStayBesideOtherFlags) {
    for (const bool joins : {false, true}) {
        watch(0).joins = joins;
        for (const std::string family : {"llama", "gpt2", "qwen35"}) {
            SCOPED_TRACE(family);
            model = TinyModel({.family = family, .blocks = 3});
            expect_close_logits(three_devices, by_tensor);
            expect_close_logits(three_devices, {.split_mode = SplitMode::tensor, .shares = {5, 0, 2}});
            expect_close_logits(two_devices, {.gpu_layers = 2, .split_mode = SplitMode::tensor});
            expect_close_logits(two_devices,
                                {.split_mode = SplitMode::tensor, .overrides = {moving("1.ffn_up", "watched2")}});
        }
        model = with_experts(3);
        expect_close_logits(two_devices, {.split_mode = SplitMode::tensor, .cpu_expert_layers = 1});
    }
}

TEST_F(SplittingTensors, EachDeviceHoldsItsShare) {
    model = TinyModel({.heads = 8, .key_value_heads = 4, .blocks = 4});
    EXPECT_THAT(
        parts_of(two_devices, {.split_mode = SplitMode::tensor, .shares = {1, 3}}),
        ElementsAre("watched0 has the input, parts of blocks 0-3", "watched1 has parts of blocks 0-3, the output"));
    EXPECT_EQ(3 * watch(0).reserved_bytes, watch(1).reserved_bytes);
    int64_t matrices = 0, all = 0;
    for (const StoredTensor& tensor : model.tensors) {
        all += tensor.byte_size();
        if (tensor.name.starts_with("blk.") && tensor.shape.size() == 2) matrices += tensor.byte_size();
    }
    const int64_t embedding = model.open().find("token_embd.weight")->byte_size();
    EXPECT_NEAR(watch(0).loaded_bytes - embedding, matrices / 4.0, matrices / 100.0);
    EXPECT_NEAR(watch(0).loaded_bytes + watch(1).loaded_bytes, all, all / 100.0) << "only norms are held twice";
}

// Three units do not halve, so the devices take turns at the larger part.
TEST_F(SplittingTensors, UnevenPartsEvenOut) {
    model = TinyModel({.heads = 3, .key_value_heads = 3, .blocks = 4});
    must(load(two_devices, by_tensor));
    EXPECT_EQ(watch(0).reserved_bytes, watch(1).reserved_bytes);
}

TEST_F(SplittingTensors, DevicesWorkAtOnceAndMeetTwiceABlock) {
    const Watch through_host = work_of_a_token(false);
    EXPECT_EQ(through_host.joint_sums, 0);
    EXPECT_EQ(watch(1).most_busy_devices, 2);
    EXPECT_EQ(through_host.reads, 1 + 2 * 5) << "the embedding, and then its terms";

    const Watch joined = work_of_a_token(true);
    EXPECT_EQ(joined.joint_sums, 2 * 5);
    EXPECT_EQ(joined.reads, 1);
    EXPECT_LE(joined.waits, 3);
}

TEST_F(SplittingTensors, ASavedStateOpensUnderAnySplit) {
    model = TinyModel({.heads = 6, .key_value_heads = 3});
    options.sequences = 2;
    options.key_format = options.value_format = Format::q8_0;
    const std::vector<Token> tokens = random_tokens(70, 1), next = random_tokens(2, 2);
    const TemporaryFolder folder;
    const auto split = must(load(two_devices, by_tensor));
    const Chunk chunk = {split->create_sequence(), tokens, 0};
    must(split->evaluate({&chunk, 1}, {}));
    must(split->save_state(chunk.sequence, folder / "state"));
    const Logits wanted = append(*split, split->fork(chunk.sequence), next);
    EXPECT_TRUE(append(*split, chunk.sequence, next) == wanted) << "a copied page";
    for (const auto& other : {must(load(watched)), must(load(three_devices, by_tensor))})
        EXPECT_LT(distance(append(*other, must(other->restore_state(folder / "state")), next), wanted), 1e-3);
}

TEST_F(SplittingTensors, TheFitLeavesWhatNoShareHolds) {
    watch(0).free_bytes = watch(1).free_bytes = 500 << 10;
    EXPECT_TRUE(fails_with(load(two_devices, by_tensor), "not enough memory"));
    watched_device();
    watch(0).free_bytes = watch(1).free_bytes = 500 << 10;
    const std::vector<std::string> parts =
        parts_of(two_devices, {.gpu_layers = fitted_layers, .split_mode = SplitMode::tensor});
    EXPECT_THAT(parts, ElementsAre(HasSubstr("parts of blocks"), HasSubstr("parts of blocks"),
                                   HasSubstr("cpu has the input, block")));
    for (int device = 0; device < 2; device++) EXPECT_LT(taken_bytes(device), watch(device).free_bytes);
}

TEST_F(SplittingTensors, TheEstimateIsWhatIsTaken) {
    model = with_experts(3);
    options.device = two_devices;
    options.placement = by_tensor;
    const Sizing sizing = must(plan_deployment(must(trace_file(model.open(), {})), options)).sizing;
    sample_logits(*must(load(two_devices, by_tensor)));
    for (int device = 0; device < 2; device++)
        EXPECT_EQ(taken_bytes(device), sizing.memory[device].weight_bytes + sizing.memory[device].cache_bytes +
                                           sizing.memory[device].working.total_bytes);
}

}  // namespace
}  // namespace skiff::test
