#include "device/mapped_weights.h"

#include <sys/resource.h>

#include "backends/builtin.h"
#include "backends/cpu/backend.h"
#include "base/host.h"
#include "engine/fixtures.h"
#include "gguf/writer.h"

namespace skiff::test {
namespace {

// A CPU that leaves every weight in its file.
void register_mapped_backend() {
    Backend backend = cpu_backend();
    backend.name = "mapped";
    backend.priority = -1;
    backend.open = [](int index, const DeviceOptions& options) -> Result<std::unique_ptr<Device>> {
        SKIFF_ASSIGN(auto device, cpu_backend().open(index, options));
        dynamic_cast<MappedWeights&>(*device).set_weight_budget({0, 0});
        return device;
    };
    register_backend(backend);
}

Logits logits_on(const std::string& device, const ModelFile& file) {
    const auto context = must(Context::load(file, {.device = device, .threads = 2, .context_tokens = 128}));
    return append(*context, context->create_sequence(), fixture_tokens(71, 1), 70);
}

void expect_same_when_mapped(const ModelFile& file) {
    register_builtin_backends();
    register_mapped_backend();
    EXPECT_TRUE(logits_on("mapped", file) == logits_on("cpu", file));
}

TEST(MappedWeights, GiveTheSameBits) {
    TinyModel model;
    model.remove("output.weight").add("token_embd.weight", {TinyShape::vocabulary, TinyShape::width}, Format::q8_0);
    model.add("blk.0.ffn_up.weight", {TinyShape::hidden_width, TinyShape::width}, Format::q4_0);
    expect_same_when_mapped(model.open());
}

TEST(MappedWeights, GiveTheSameBitsInExpertsAndHeads) {
    SKIP_WITHOUT_SHARED("conformance/models");
    expect_same_when_mapped(fixture("deepseek2").open());
}

// Its feed-forward matrices repeat the usual ones, and take 96 MiB.
ModelFile large_model() {
    constexpr int64_t repeats = 683, hidden = repeats * TinyShape::hidden_width;
    TinyModel model;
    model.set("feed_forward_length", static_cast<uint32_t>(hidden));
    for (StoredTensor& tensor : model.tensors) {
        if (tensor.shape.size() != 2 || tensor.name.find("ffn_") == std::string::npos) continue;
        const std::vector<float> once = must(tensor.load_floats());
        std::vector<float> values;
        for (int64_t i = 0; i < repeats; i++) values.insert(values.end(), once.begin(), once.end());
        std::ranges::replace(tensor.shape, TinyShape::hidden_width, hidden);
        tensor = tensor_from_bytes({tensor.name, Format::f32, tensor.shape}, SharedBytes::adopt(std::move(values)));
    }
    return model.open();
}

TEST(MappedWeights, LetAModelRunInLessMemoryThanItsSize) {
    const ModelFile file = large_model();
    const auto logits = [&]() -> Result<Logits> {
        const ContextOptions options = {.device = "cpu", .threads = 1, .context_tokens = 64, .micro_batch_tokens = 4};
        SKIFF_ASSIGN(const auto context, Context::load(file, options));
        return logits_alone(*context, random_tokens(2, 1));
    };
    register_builtin_backends();
    const Logits wanted = must(logits());

    rlimit original = {};
    ASSERT_EQ(getrlimit(RLIMIT_AS, &original), 0);
    rlimit lowered = {std::min<rlim_t>(original.rlim_cur, rlim_t{1} << 50), original.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &lowered), 0);
    lowered.rlim_cur -= *available_address_space() - (80 << 20);
    ASSERT_EQ(setrlimit(RLIMIT_AS, &lowered), 0);
    const Result<Logits> limited = logits();
    setrlimit(RLIMIT_AS, &original);
    EXPECT_TRUE(must(limited) == wanted);
}

}  // namespace
}  // namespace skiff::test
