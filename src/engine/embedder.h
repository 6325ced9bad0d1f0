// Turns texts into vectors, and pairs of texts into scores.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/context.h"
#include "gguf/pooling.h"
#include "text/tokenizer.h"

namespace skiff {

// As in llama.cpp: from 1 up, the order of a p-norm.
constexpr int no_norm = -1, int16_norm = 0, euclidean_norm = 2;

// A row of zeros stays as it is.
void normalize(std::span<float> row, int norm);

struct EmbeddingSettings {
    Pooling pooling = Pooling::none;
    int norm = euclidean_norm;        // the one that the model is meant to be used with
    std::vector<std::string> labels;  // of the scores; may be empty
    std::string pair_template;        // holds {query} and {document}; empty where a pair is simply joined

    // The model's own, but for a `pooling` that is given.
    static Result<EmbeddingSettings> read(const ModelFile& file, std::optional<Pooling> pooling = {});
    // Sets what an Embedder needs of its context.
    void prepare(ContextOptions& options) const;
};

// A good ContextOptions::sequences: enough short texts to fill a step.
constexpr int64_t embedding_sequences = 128;

// One thread at a time for embed(). The const functions may run on any thread meanwhile.
class Embedder {
public:
    Embedder(std::unique_ptr<Context> context, Tokenizer tokenizer, EmbeddingSettings settings);

    const Context& context() const { return *context_; }
    const Tokenizer& tokenizer() const { return tokenizer_; }
    const EmbeddingSettings& settings() const { return settings_; }
    int64_t width() const { return context_->model().output_size; }

    // One text, or for scores also a query and a document. With `parse_special` they may spell control tokens.
    Result<JoinedTexts> tokenize(std::span<const std::string_view> texts, bool parse_special = false) const;
    // Refuses an input without tokens, one longer than the model takes, and unknown tokens. Nothing is ever cut.
    Status check(const JoinedTexts& input) const;

    // For each input a row of width() values, or without pooling one for each token. They are not yet normalized.
    // As many inputs share a step as fit.
    Result<std::vector<std::vector<float>>> embed(std::span<const JoinedTexts> inputs);

private:
    Chunk start_chunk(const JoinedTexts& input);
    Status run_batch(std::span<const Chunk> chunks, std::span<std::vector<float>> results);

    std::unique_ptr<Context> context_;
    Tokenizer tokenizer_;
    EmbeddingSettings settings_;
};

}  // namespace skiff
