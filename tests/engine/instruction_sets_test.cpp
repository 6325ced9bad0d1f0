// Whole models on each instruction set. tests/cross builds this for other architectures too.
#include <nlohmann/json.hpp>

#include "base/byte_order.h"
#include "base/files.h"
#include "base/strings.h"
#include "engine/context.h"
#include "gguf/writer.h"
#include "support/every_target.h"

namespace skiff::test {
namespace {

class ModelsOnEveryTarget : public OnEveryTarget {
protected:
    static std::unique_ptr<Context> load(const ModelFile& file, ContextOptions options = {}) {
        register_backend({"target", -1, cpu_backend().count_devices,
                          [](int, const DeviceOptions& wanted) { return cpu::open(target(), wanted); }});
        options.device = "target";
        options.threads = 1;
        return must(Context::load(file, options));
    }

    // The last two tokens go one by one, as in generation.
    static std::vector<float> run(Context& context, SequenceId sequence, std::span<const Token> tokens) {
        std::vector<float> all;
        for (const auto part : {tokens.first(tokens.size() - 2), tokens.last(2).first(1), tokens.last(1)}) {
            const Chunk chunk = {sequence, part, std::ssize(part)};
            must(context.evaluate({&chunk, 1}, [&](size_t, std::span<float> row) {
                all.insert(all.end(), row.begin(), row.end());
                return Status();
            }));
        }
        return all;
    }

    // Relative, over as much as `got` has.
    static double error_of(std::span<const float> got, std::span<const float> wanted) {
        double error = 0, size = 0;
        for (size_t i = 0; i < got.size(); i++) {
            error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
            size += wanted[i] * wanted[i];
        }
        return std::sqrt(error / size);
    }

    struct Conformance {
        ModelFile file;
        std::vector<Token> tokens;  // the first few
        std::vector<float> logits;
        double tolerance;
    };

    static Conformance conformance(const std::string& family) {
        const std::string stem = shared_path("conformance/models/" + family);
        const auto settings = nlohmann::json::parse(must(read_file(stem + ".json")));
        const std::string bytes = must(read_file(stem + ".logits"));
        Conformance found = {must(ModelFile::open(stem + ".gguf")), settings["tokens"], {}, settings["tolerance"]};
        found.tokens.resize(36);  // enough for a matrix unit
        for (size_t at = 0; at < bytes.size(); at += 4) found.logits.push_back(load_little<float>(&bytes[at]));
        return found;
    }
};

TEST_P(ModelsOnEveryTarget, Conform) {
    SKIP_WITHOUT_SHARED("conformance/models");
    for (const char* family : {"llama", "deepseek2", "qwen35"}) {
        const Conformance model = conformance(family);
        const auto context = load(model.file, {.context_tokens = 128});
        EXPECT_LT(error_of(run(*context, context->create_sequence(), model.tokens), model.logits), model.tolerance)
            << family;
    }
}

// The conformance models have floats. With 8 bits, weights and activations each lose under a percent in a product.
TEST_P(ModelsOnEveryTarget, ConformWhenQuantized) {
    SKIP_WITHOUT_SHARED("conformance/models");
    const Conformance model = conformance("llama");
    std::vector<StoredTensor> tensors = model.file.tensors();
    int quantized = 0;
    for (StoredTensor& tensor : tensors) {
        if (tensor.shape.size() != 2 || tensor.shape[1] % 32 != 0) continue;
        std::vector<std::byte> bytes(stored_bytes(Format::q8_0, tensor.elements()));
        encode(Format::q8_0, must(tensor.load_floats()), bytes.data());
        tensor = tensor_from_bytes({tensor.name, Format::q8_0, tensor.shape}, SharedBytes::adopt(std::move(bytes)));
        quantized++;
    }
    ASSERT_GT(quantized, 7);
    const TemporaryFolder folder;
    must(write_gguf(folder / "q8_0.gguf", model.file.metadata(), tensors));
    const auto context = load(must(ModelFile::open(folder / "q8_0.gguf")), {.context_tokens = 128});
    EXPECT_LT(error_of(run(*context, context->create_sequence(), model.tokens), model.logits), 0.04);
}

// These states were saved on x86, and between them hold q8_0, f16 and f32.
TEST_P(ModelsOnEveryTarget, GoOnFromASavedStateAndSaveTheSameBytes) {
    for (const std::string stem : {"tests/engine/data/windowed", "tests/engine/data/hybrid"}) {
        const auto context = load(must(ModelFile::open(stem + ".gguf")), {.sequences = 2, .key_format = Format::q8_0});
        const SequenceId restored = must(context->restore_state(stem + ".v1.state"));
        const TemporaryFolder folder;
        must(context->save_state(restored, folder / "again"));
        EXPECT_TRUE(must(read_file(folder / "again")) == must(read_file(stem + ".v1.state"))) << stem;

        const std::vector<Token> more = {'a', 'n', 'd'};
        const std::span<const Token> saved = context->cache().tokens(restored);
        std::vector<Token> all(saved.begin(), saved.end());
        all.insert(all.end(), more.begin(), more.end());
        const std::vector<float> got = run(*context, restored, more);
        const std::vector<float> wanted = run(*context, context->create_sequence(), all);
        EXPECT_LT(error_of(got, std::span(wanted).last(got.size())), 0.02) << stem;
    }
}

RUN_ON_EVERY_TARGET(ModelsOnEveryTarget);

TEST(Emulated, TheProcessorGetsItsInstructionSet) {
    const auto expected = environment("SKIFF_TEST_CPU");
    if (!expected) GTEST_SKIP() << "only an emulator's processor is known";
    EXPECT_EQ(must(cpu::choose_target("")).name, *expected);
}

}  // namespace
}  // namespace skiff::test
