// Small random models, and ways to run them on every device.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "engine/context.h"
#include "gguf/model_file.h"
#include "support/test_support.h"
#include "text/tokenizer.h"

namespace skiff::test {

struct TinyShape {
    std::string family = "llama";  // or qwen3, gpt2, mamba2, or qwen35 with every other block recurrent
    int64_t heads = 4;
    int64_t key_value_heads = 2;
    int64_t key_size = 32;
    int64_t value_size = 32;
    int64_t blocks = 2;

    static constexpr int64_t width = 64, hidden_width = 96, vocabulary = 260, context = 320;
};

// Tests change its settings and tensors, then open it through a GGUF file.
class TinyModel {
public:
    explicit TinyModel(const TinyShape& shape = {});

    template <class T>
    TinyModel& set(const std::string& key, const T& value) {
        metadata.set(family_ + "." + key, value);
        return *this;
    }
    // Both replace a tensor of the same name.
    TinyModel& add(const std::string& name, const std::vector<int64_t>& shape, Format format = Format::f32);
    TinyModel& add(const std::string& name, const std::vector<int64_t>& shape, const std::vector<float>& values,
                   Format format = Format::f32);
    TinyModel& remove(const std::string& name);
    std::vector<float> values(const std::string& name) const;

    ModelFile open() const;

    Metadata metadata;
    std::vector<StoredTensor> tensors;

private:
    std::string family_;
    std::mt19937 random_{1};
};

constexpr Token end_token = 256;

// A token for each byte, and one that ends the text.
Tokenizer byte_tokenizer();

std::vector<Token> random_tokens(int64_t count, unsigned seed);

using Logits = std::vector<float>;

// Appends the tokens, `step` at a time, and gives every row.
Logits append(Context& context, SequenceId sequence, std::span<const Token> tokens, size_t step = SIZE_MAX);
// The last `rows` rows for a new sequence of these tokens.
Logits logits_alone(Context& context, std::span<const Token> tokens, size_t rows = SIZE_MAX);

// Relative L2 error.
double distance(std::span<const float> got, std::span<const float> wanted);

// Kernels for different batch sizes round differently. A wrong key or position moves logits a hundred times as far.
constexpr double batching_tolerance = 5e-3;

// A test that runs on each back end which is ever chosen by default, and skips those with no device.
class OnEachDevice : public testing::TestWithParam<std::string> {
protected:
    void SetUp() override;
    std::unique_ptr<Context> load(const ModelFile& file, ContextOptions options = {}) const;
    std::unique_ptr<Context> load(const ContextOptions& options = {}) const {
        return load(TinyModel().open(), options);
    }
};

std::vector<std::string> device_names();

#define RUN_ON_EACH_DEVICE(suite)                                                              \
    INSTANTIATE_TEST_SUITE_P(Devices, suite, testing::ValuesIn(::skiff::test::device_names()), \
                             [](const auto& test) { return test.param; })

}  // namespace skiff::test
