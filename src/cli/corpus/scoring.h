// Scoring a model's predictions of a text, alone or against those of a base run.
//
// A base run's file is llama-perplexity's, so either program can judge the other. After "_logits_" come the chunk
// length, the vocabulary's size, the number of chunks and the tokens, all of 32 bits. Then each scored token has a
// record: an f32 step, an f32 floor, and a u16 for each token of the vocabulary, padded to an even count. A token's
// log-probability is floor + step * code.
#pragma once

#include <span>
#include <string>

#include "base/mapped_file.h"
#include "cli/corpus/corpus.h"

namespace skiff::cli {

// The first half of a chunk is only context, and the last token has no successor to predict.
inline int64_t first_scored(const Corpus& corpus) { return corpus.chunk_tokens / 2; }
inline int64_t scored_in_chunk(const Corpus& corpus) { return corpus.chunk_tokens - 1 - first_scored(corpus); }

int64_t record_bytes(int64_t vocabulary_size);
std::string base_run_header(const Corpus& corpus, int64_t vocabulary_size);

struct BaseRun {
    Corpus corpus;
    int64_t vocabulary_size;
    SharedBytes records;

    static Result<BaseRun> open(const std::string& path);
};

// Of one prediction.
struct Score {
    double loss = 0;  // the negative log-probability of the token that came
    double base_loss = 0;
    double divergence = 0;  // KL, from the base run
    bool same_top = false;
};

// `record_to_fill` and `base_record` may be null.
Score score_prediction(std::span<const float> logits, Token next, std::byte* record_to_fill,
                       const std::byte* base_record);

// A line for each figure, with the standard error of its mean.
std::string report_scores(std::span<const Score> scores, bool has_base);

}  // namespace skiff::cli
