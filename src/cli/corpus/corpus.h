// A long text, cut into chunks that are each evaluated from an empty context.
#pragma once

#include <string>
#include <vector>

#include "cli/context_flags.h"
#include "text/tokenizer.h"

namespace skiff::cli {

struct Corpus {
    int64_t chunk_tokens = 0;
    std::vector<Token> tokens;  // whole chunks

    int64_t chunks() const { return std::ssize(tokens) / chunk_tokens; }
    void keep_first(int64_t count);  // -1 for all
    // In place of their first tokens, if the model's texts start with it.
    Status start_chunks_with_bos(const Tokenizer& tokenizer);
};

struct CorpusFlags {
    static constexpr int64_t default_chunk_tokens = 512;

    std::string path;
    int64_t chunks = -1;
    bool parse_special = false;

    void declare(Flags& flags);
    Result<Corpus> read(const Tokenizer& tokenizer, int64_t chunk_tokens) const;
};

// Gives `sink` the rows of each chunk's last `outputs` tokens, with the index of the token in the corpus.
using CorpusSink = std::function<Status(int64_t token, std::span<const float> row)>;
Status evaluate_corpus(Context& context, const Corpus& corpus, int64_t outputs, const CorpusSink& sink);

}  // namespace skiff::cli
