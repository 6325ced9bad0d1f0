#include "engine/embedder.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/log.h"
#include "gguf/model_file.h"

namespace skiff {
namespace {

constexpr std::string_view query_field = "{query}", document_field = "{document}";

// In one pass, so that a query that spells a field stays as it is.
std::vector<TextSegment> fill_template(std::string_view source, std::string_view query, std::string_view document,
                                       bool trust_texts) {
    std::vector<TextSegment> segments;
    while (true) {
        const size_t at = std::min(source.find(query_field), source.find(document_field));
        segments.push_back({std::string(source.substr(0, at)), true});
        if (at == std::string_view::npos) return segments;
        const bool is_query = source.substr(at).starts_with(query_field);
        segments.push_back({std::string(is_query ? query : document), trust_texts});
        source.remove_prefix(at + (is_query ? query_field : document_field).size());
    }
}

void softmax(std::span<float> row) {
    const float highest = std::ranges::max(row);
    for (float& value : row) value = std::exp(value - highest);
    normalize(row, 1);
}

}  // namespace

void normalize(std::span<float> row, int norm) {
    constexpr double int16_peak = 32760;
    if (norm < 0) return;
    double peak = 0;
    for (const float value : row) peak = std::max<double>(peak, std::abs(value));
    if (peak == 0) return;
    double length = peak / int16_peak;
    if (norm != int16_norm) {
        double sum = 0;  // relative to the peak, so that no order overflows
        for (const float value : row) {
            const double share = std::abs(value) / peak;
            sum += norm == euclidean_norm ? share * share : std::pow(share, norm);
        }
        length = peak * std::pow(sum, 1.0 / norm);
    }
    for (float& value : row) value = static_cast<float>(value / length);
}

Result<EmbeddingSettings> EmbeddingSettings::read(const ModelFile& file, std::optional<Pooling> pooling) {
    const Metadata& metadata = file.metadata();
    SKIFF_ASSIGN(const std::string family, metadata.get_string("general.architecture"));
    if (!pooling) {
        SKIFF_ASSIGN(int64_t type, metadata.get_int(family + ".pooling_type", 0));
        if (type == -1 || type == UINT32_MAX) type = 0;  // "unspecified"
        if (type < 0 || type >= std::ssize(pooling_names)) return fail("the pooling type {} is unknown", type);
        pooling = static_cast<Pooling>(type);
    }
    EmbeddingSettings settings = {.pooling = *pooling};
    SKIFF_ASSIGN(const bool normalizes, metadata.get_bool(family + ".pooling_normalize", true));
    if (!normalizes || pooling == Pooling::rank) settings.norm = no_norm;
    if (pooling != Pooling::rank) return settings;

    if (family == "bert" && file.find("cls.output.weight") && !file.find("cls.weight"))
        log_message(LogLevel::warning, "the classifier has no pooler; if its conversion dropped one, scores are wrong");
    if (const std::string key = family + ".classifier.output_labels"; metadata.contains(key)) {
        SKIFF_ASSIGN(settings.labels, metadata.get_strings(key));
    }
    SKIFF_ASSIGN(settings.pair_template, metadata.get_string("tokenizer.chat_template.rerank", ""));
    return settings;
}

void EmbeddingSettings::prepare(ContextOptions& options) const {
    options.task.output = pooling == Pooling::rank ? Task::Output::scores : Task::Output::embeddings;
    options.snapshots = 0;
}

Embedder::Embedder(std::unique_ptr<Context> context, Tokenizer tokenizer, EmbeddingSettings settings)
    : context_(std::move(context)), tokenizer_(std::move(tokenizer)), settings_(std::move(settings)) {
    SKIFF_ASSERT(context_->options().task.output != Task::Output::logits);
}

Result<JoinedTexts> Embedder::tokenize(std::span<const std::string_view> texts, bool parse_special) const {
    if (settings_.pair_template.empty() || texts.size() < 2) return tokenizer_.encode_joined(texts, parse_special);
    if (texts.size() > 2) return fail("this model takes a query and a document, not {} parts", texts.size());
    const std::vector<TextSegment> segments = fill_template(settings_.pair_template, texts[0], texts[1], parse_special);
    SKIFF_ASSIGN(std::vector<Token> tokens, tokenizer_.encode_segments(segments, true));
    return JoinedTexts{std::move(tokens)};
}

Status Embedder::check(const JoinedTexts& input) const {
    if (input.tokens.empty()) return fail("it is empty");
    if (std::ssize(input.tokens) > context_->options().context_tokens)
        return fail("it has {} tokens, more than {}; shorten or split it", input.tokens.size(),
                    context_->describe_limit());
    return context_->check_tokens(input.tokens);
}

Chunk Embedder::start_chunk(const JoinedTexts& input) {
    const ModelInfo& model = context_->model();
    const Pooling pooling = settings_.pooling;
    Chunk chunk = {.sequence = context_->create_sequence(), .tokens = input.tokens, .second_text = input.second_text};
    if (pooling == Pooling::none || pooling == Pooling::mean) chunk.outputs = std::ssize(input.tokens);
    // An encoder's head reads the first token, and a decoder's the last.
    if (pooling == Pooling::cls || (pooling == Pooling::rank && model.encoder)) {
        if (model.causal) chunk.tokens = chunk.tokens.first(1);  // the others cannot change it
        chunk.leading_outputs = true;
    }
    return chunk;
}

Status Embedder::run_batch(std::span<const Chunk> chunks, std::span<std::vector<float>> results) {
    SKIFF_TRY(context_->evaluate(chunks, [&](size_t chunk, std::span<float> row) -> Status {
        std::vector<float>& result = results[chunk];
        if (result.empty() || settings_.pooling == Pooling::none)
            result.insert(result.end(), row.begin(), row.end());
        else
            std::ranges::transform(result, row, result.begin(), std::plus());
        return {};
    }));
    for (size_t i = 0; i < chunks.size(); i++) {
        if (!check_finite(results[i]))
            return fail("the model gave non-finite values: its weights are damaged or its values overflow");
        if (settings_.pooling == Pooling::mean)
            for (float& value : results[i]) value /= static_cast<float>(chunks[i].outputs);
        // The template asks a question, and the rows of the head are the possible answers.
        if (!settings_.pair_template.empty() && width() > 1) softmax(results[i]);
    }
    return {};
}

Result<std::vector<std::vector<float>>> Embedder::embed(std::span<const JoinedTexts> inputs) {
    for (size_t i = 0; i < inputs.size(); i++)
        if (const Status fits = check(inputs[i]); !fits) return fits.error().within(fmt::format("input {}", i));

    SKIFF_TRY(context_->recover());
    const ContextOptions& options = context_->options();
    std::vector<std::vector<float>> results(inputs.size());
    std::vector<Chunk> batch;
    for (size_t done = 0; done < inputs.size(); done += batch.size()) {
        batch.clear();
        int64_t tokens = 0;
        while (done + batch.size() < inputs.size() && std::ssize(batch) < options.sequences) {
            batch.push_back(start_chunk(inputs[done + batch.size()]));
            tokens += std::ssize(batch.back().tokens);
            if (batch.size() == 1 || (tokens <= options.micro_batch_tokens && context_->has_room(batch))) continue;
            context_->free(batch.back().sequence);
            batch.pop_back();
            break;
        }
        const Status status = run_batch(batch, std::span(results).subspan(done));
        for (const Chunk& chunk : batch) context_->free(chunk.sequence);
        SKIFF_TRY(status);
    }
    return results;
}

}  // namespace skiff
