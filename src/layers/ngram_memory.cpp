#include "layers/ngram_memory.h"

#include <cmath>
#include <numeric>

#include "layers/hyper_connections.h"
#include "layers/sparse_attention.h"

namespace skiff {
namespace {

constexpr int64_t max_taps = 16;
constexpr int64_t max_exact_id = 1 << 24;  // in f32

std::vector<int64_t> read_list(ModelBuilder& model, std::string_view key, int64_t size) {
    std::vector<int64_t> values = model.integers(key);
    if (std::ssize(values) < size)
        model.set_error(fail("{} has {} values, but needs {}", model.full_key(key), values.size(), size));
    values.resize(size);
    return values;
}

// Each length from 2 up has as many heads.
op::NgramEmbedding read_hashing(ModelBuilder& model, int64_t length) {
    if (length < 2) model.set_error(fail("{} is {}, which is below 2", model.full_key("ple.ngram_size"), length));
    if (!model.ok()) return {};
    const int64_t each = size_up_to(model, "ple.heads_per_ngram", op::NgramEmbedding::max_heads / (length - 1));
    const int64_t heads = (length - 1) * each;
    const std::vector<int64_t> multipliers = read_list(model, "ple.layer_multipliers", length),
                               first_rows = read_list(model, "ple.head_offsets", heads),
                               rows = read_list(model, "ple.head_vocab_sizes", heads);
    op::NgramEmbedding hashing = {.multipliers = {multipliers.begin(), multipliers.end()},
                                  .separator = model.block_count("ple.eos_token_id", 0)};
    for (int64_t head = 0; head < heads; head++)
        hashing.heads.push_back({2 + head / each, first_rows[head], rows[head]});
    return hashing;
}

Value delay(ModelBuilder& model, const StoredRows& history, int64_t distance, float fill = 0) {
    return model.graph().apply(op::Delay{distance, fill}, {history.rows, model.step(StepInput::sequences),
                                                           model.step(StepInput::page_table, history.paging)});
}

Value embed_ngrams(ModelBuilder& model, const std::string& prefix, int64_t length, int64_t window) {
    Graph& graph = model.graph();
    const op::NgramEmbedding hashing = read_hashing(model, length);
    const int64_t vocabulary = model.rows_of("token_embd.weight");
    if (vocabulary > max_exact_id)
        model.set_error(fail("{} tokens are above the limit of {} for n-grams", vocabulary, max_exact_id));
    if (!model.ok()) return {};
    std::vector<float> all_ids(vocabulary);
    std::iota(all_ids.begin(), all_ids.end(), 0.0f);
    std::vector<Value> ids = {
        graph.gather(model.constant("token_ids", {vocabulary, 1}, std::move(all_ids)), model.step(StepInput::tokens))};
    const StoredRows history = store_history(model, prefix + "ple_tokens", ids[0], window);
    for (int64_t distance = 1; distance < length; distance++)
        ids.push_back(delay(model, history, distance, static_cast<float>(hashing.separator)));

    const std::string table = "per_layer_token_embd.weight";
    const int64_t rows = model.rows_of(table), width = model.size("embedding_length_per_layer_input");
    return graph.apply(hashing, {model.matrix(table, rows, width), graph.concat(ids, -1)});
}

Value tap_weights(ModelBuilder& model, const SourceTensor& kernel, const std::string& name, int64_t channels,
                  int64_t taps, int64_t tap) {
    const WeightLoader load = [=]() -> Result<SharedBytes> {
        SKIFF_ASSIGN(const SharedBytes stored, kernel.load());
        std::vector<float> all(channels * taps), weights(channels);
        decode(kernel.format, stored.bytes.data(), all);
        for (int64_t channel = 0; channel < channels; channel++) weights[channel] = all[channel * taps + tap];
        return SharedBytes::adopt(std::move(weights));
    };
    return model.input(fmt::format("{}[{}]", name, tap), {Format::f32, {channels}}, load);
}

// Over time, for each channel of x[tokens, channels], with `dilation` tokens between taps.
Value convolve(ModelBuilder& model, const std::string& prefix, const Value& x, int64_t taps, int64_t dilation,
               int64_t window) {
    const std::string name = prefix + "ple_conv1d.weight";
    const std::optional<SourceTensor> kernel = model.take(name, {width_of(x), taps});
    if (!kernel) return {};
    const StoredRows history = store_history(model, prefix + "ple_history", x, window);
    const Expression product = Expression::operand(0) * Expression::operand(1);
    Value sum = model.graph().map(product, {x, tap_weights(model, *kernel, name, width_of(x), taps, taps - 1)});
    for (int64_t back = 1; back < taps; back++)
        sum = model.graph().map(product + Expression::operand(2),
                                {delay(model, history, back * dilation),
                                 tap_weights(model, *kernel, name, width_of(x), taps, taps - 1 - back), sum});
    return sum;
}

}  // namespace

std::optional<int64_t> read_ngram_block(ModelBuilder& model, int64_t blocks) {
    constexpr std::string_view key = "ple.layers";
    const std::vector<int64_t> list = model.has(key) ? model.integers(key) : std::vector<int64_t>();
    if (list.empty()) return std::nullopt;
    // A file has one table and one set of hashes.
    if (list.size() > 1 || list[0] < 0 || list[0] >= blocks)
        model.set_error(fail("{} should name one of the {} blocks", model.full_key(key), blocks));
    return list[0];
}

Value recall_ngrams(ModelBuilder& model, const std::string& prefix, const Value& streams, float epsilon) {
    const int64_t length = size_up_to(model, "ple.ngram_size", op::NgramEmbedding::max_length);
    const int64_t taps = size_up_to(model, "ple.conv_kernel", max_taps);
    // The same for tokens and for the convolution, so that they share pages.
    const int64_t window = std::max(length, (taps - 1) * length + 1);
    const Value found = embed_ngrams(model, prefix, length, window);
    if (!model.ok()) return {};
    Graph& graph = model.graph();
    const Expression a = Expression::operand(0), b = Expression::operand(1), c = Expression::operand(2);
    const Shape& shape = streams.type.shape;
    const int64_t width = streams.type.width(), channels = streams.type.inner_elements();

    const Value keys = graph.view(linear(model, prefix + "ple_key", found, channels), shape);
    const Value values = graph.view(linear(model, prefix + "ple_value", found, width), {Symbol::tokens, 1, width});
    const Value products = graph.map(a * b, {norm_streams(model, prefix + "ple_norm_key", keys, epsilon),
                                             norm_streams(model, prefix + "ple_norm_query", streams, epsilon)});
    const Expression score = a / std::sqrt(static_cast<float>(width));
    const Value gates =
        graph.map(sigmoid(sqrt(max(abs(score), 1e-6f)) * sign(score)), {graph.apply(op::Sum{}, {products})});
    const Value recalled = graph.map(a * b, {gates, values});

    const Value normed = norm_streams(model, prefix + "ple_norm_conv", recalled, epsilon);
    const Value spread = convolve(model, prefix, graph.view(normed, {Symbol::tokens, channels}), taps, length, window);
    return graph.map(a + b + c * sigmoid(c), {streams, recalled, graph.view(spread, shape)});
}

}  // namespace skiff
