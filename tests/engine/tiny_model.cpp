#include "engine/tiny_model.h"

#include <algorithm>
#include <cmath>

#include "backends/builtin.h"
#include "device/registry.h"
#include "gguf/writer.h"

namespace skiff::test {
namespace {

// Its keys are long enough for the chunked kernels, and its slowest head remembers for hundreds of tokens.
void add_recurrent_layer(TinyModel& model, const std::string& prefix, bool delta_net) {
    constexpr int64_t width = TinyShape::width, heads = 4, inner = 32, key_size = 64, taps = 4;
    constexpr int64_t channels = inner + 2 * key_size;
    model.set("ssm.time_step_rank", heads).set("ssm.inner_size", inner).set("ssm.state_size", key_size);
    model.set("ssm.conv_kernel", taps).set("full_attention_interval", 2);
    model.add(prefix + "ssm_conv1d.weight", {channels, taps}).add(prefix + "ssm_out.weight", {width, inner});
    model.add(prefix + "ssm_dt.bias", {heads}).add(prefix + "ssm_a", {heads}, {-0.003f, -0.02f, -0.1f, -1});
    model.add(prefix + "ssm_norm.weight", {delta_net ? inner / heads : inner});
    if (delta_net) {
        model.add(prefix + "attn_qkv.weight", {channels, width}).add(prefix + "attn_gate.weight", {inner, width});
        model.add(prefix + "ssm_alpha.weight", {heads, width}).add(prefix + "ssm_beta.weight", {heads, width});
    } else {
        model.add(prefix + "ssm_in.weight", {inner + channels + heads, width}).add(prefix + "ssm_d", {heads});
    }
}

}  // namespace

TinyModel::TinyModel(const TinyShape& shape) : family_(shape.family) {
    const bool gpt2 = family_ == "gpt2", hybrid = family_ == "qwen35", mamba = family_ == "mamba2";
    const int64_t width = TinyShape::width, hidden = TinyShape::hidden_width;
    metadata.set("general.architecture", family_);
    set("context_length", TinyShape::context).set("embedding_length", width).set("feed_forward_length", hidden);
    set("block_count", shape.blocks);
    set("attention.head_count", shape.heads).set("attention.head_count_kv", shape.key_value_heads);
    set("attention.key_length", shape.key_size).set("attention.value_length", shape.value_size);
    set(gpt2 ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon", 1e-5f);

    const auto add_layer = [&](const std::string& name, const std::vector<int64_t>& sizes) {
        add(name + ".weight", sizes);
        if (gpt2) add(name + ".bias", {sizes[0]});
    };
    add("token_embd.weight", {TinyShape::vocabulary, width}).add("output.weight", {TinyShape::vocabulary, width});
    if (gpt2) add("position_embd.weight", {TinyShape::context, width});
    add_layer("output_norm", {width});
    for (int64_t block = 0; block < shape.blocks; block++) {
        const std::string prefix = fmt::format("blk.{}.", block);
        add_layer(prefix + "attn_norm", {width});
        if (mamba || (hybrid && block % 2 == 0)) {
            add_recurrent_layer(*this, prefix, hybrid);
        } else {
            add_layer(prefix + "attn_q", {shape.heads * (shape.key_size + (hybrid ? shape.value_size : 0)), width});
            add_layer(prefix + "attn_k", {shape.key_value_heads * shape.key_size, width});
            add_layer(prefix + "attn_v", {shape.key_value_heads * shape.value_size, width});
            add_layer(prefix + "attn_output", {width, shape.heads * shape.value_size});
            if (family_ == "qwen3" || hybrid) add_layer(prefix + "attn_q_norm", {shape.key_size});
            if (family_ == "qwen3" || hybrid) add_layer(prefix + "attn_k_norm", {shape.key_size});
        }
        if (mamba) continue;
        add_layer(prefix + (hybrid ? "post_attention_norm" : "ffn_norm"), {width});
        if (!gpt2) add_layer(prefix + "ffn_gate", {hidden, width});
        add_layer(prefix + "ffn_up", {hidden, width});
        add_layer(prefix + "ffn_down", {width, hidden});
    }
}

TinyModel& TinyModel::add(const std::string& name, const std::vector<int64_t>& shape, Format format) {
    // Matrices keep the size of what they multiply, and the weights of norms lie near 1.
    const float mean = name.ends_with("norm.weight") ? 1 : 0;
    const float reach = shape.size() == 1 ? 0.3f : std::sqrt(3.0f / shape.back());
    std::vector<float> values(TensorInfo{name, format, shape}.elements());
    for (float& value : values) value = mean + reach * (random_() / 0x1p31f - 1);
    return add(name, shape, values, format);
}

TinyModel& TinyModel::add(const std::string& name, const std::vector<int64_t>& shape, const std::vector<float>& values,
                          Format format) {
    std::vector<std::byte> bytes(stored_bytes(format, std::ssize(values)));
    if (can_encode(format)) encode(format, values, bytes.data());
    remove(name).tensors.push_back(tensor_from_bytes({name, format, shape}, SharedBytes::adopt(std::move(bytes))));
    return *this;
}

TinyModel& TinyModel::remove(const std::string& name) {
    std::erase_if(tensors, [&](const StoredTensor& tensor) { return tensor.name == name; });
    return *this;
}

std::vector<float> TinyModel::values(const std::string& name) const {
    return must(std::ranges::find(tensors, name, &StoredTensor::name)->load_floats());
}

ModelFile TinyModel::open() const {
    const TemporaryFolder folder;
    must(write_gguf(folder / "tiny.gguf", metadata, tensors));
    return must(ModelFile::open(folder / "tiny.gguf"));
}

Tokenizer byte_tokenizer() {
    Vocabulary vocabulary = {.kind = VocabularyKind::sentencepiece, .eos = end_token};
    for (int byte = 0; byte < 256; byte++) vocabulary.pieces.push_back(fmt::format("<0x{:02X}>", byte));
    vocabulary.pieces.emplace_back("</s>");
    vocabulary.types.assign(256, TokenType::byte);
    vocabulary.types.push_back(TokenType::control);
    return must(Tokenizer::create(std::move(vocabulary)));
}

std::vector<Token> random_tokens(int64_t count, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<Token> tokens(count);
    for (Token& token : tokens) token = static_cast<Token>(random() % 256);
    return tokens;
}

namespace {

LogitsSink collect_into(Logits& logits) {
    return [&logits](size_t, std::span<float> row) -> Status {
        logits.insert(logits.end(), row.begin(), row.end());
        return {};
    };
}

}  // namespace

Logits append(Context& context, SequenceId sequence, std::span<const Token> tokens, size_t step) {
    Logits logits;
    while (!tokens.empty()) {
        const size_t count = std::min(step, tokens.size());
        const Chunk chunk = {sequence, tokens.first(count), static_cast<int64_t>(count)};
        must(context.evaluate({&chunk, 1}, collect_into(logits)));
        tokens = tokens.subspan(count);
    }
    return logits;
}

Logits logits_alone(Context& context, std::span<const Token> tokens, size_t rows) {
    Logits logits;
    const Chunk chunk = {context.create_sequence(), tokens, static_cast<int64_t>(std::min(rows, tokens.size()))};
    must(context.evaluate({&chunk, 1}, collect_into(logits)));
    context.free(chunk.sequence);
    return logits;
}

double distance(std::span<const float> got, std::span<const float> wanted) {
    if (got.size() != wanted.size()) return INFINITY;
    double error = 0, norm = 0;
    for (size_t i = 0; i < got.size(); i++) {
        error += std::pow(double{got[i]} - wanted[i], 2);
        norm += std::pow(double{wanted[i]}, 2);
    }
    return std::sqrt(error / norm);
}

void OnEachDevice::SetUp() {
    const auto backend = std::ranges::find(backends(), GetParam(), &Backend::name);
    if (const Result<int> count = backend->count_devices(); !count) GTEST_SKIP() << count.error().message;
    if (backend->only_when_named(0)) GTEST_SKIP() << "a software driver is too slow for whole models";
}

std::unique_ptr<Context> OnEachDevice::load(const ModelFile& file, ContextOptions options) const {
    options.device = GetParam();
    return must(Context::load(file, options));
}

std::vector<std::string> device_names() {
    register_builtin_backends();
    std::vector<std::string> names;
    for (const Backend& backend : backends())
        if (backend.priority >= 0) names.emplace_back(backend.name);
    return names;
}

}  // namespace skiff::test
