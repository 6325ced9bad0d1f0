#include "cli/corpus/corpus.h"

#include "base/progress.h"
#include "base/text_file.h"
#include "cli/console.h"

namespace skiff::cli {

void Corpus::keep_first(int64_t count) {
    if (count >= 0 && count < chunks()) tokens.resize(count * chunk_tokens);
}

Status Corpus::start_chunks_with_bos(const Tokenizer& tokenizer) {
    SKIFF_ASSIGN(const std::vector<Token> added, tokenizer.encode(""));
    if (added.empty() || added[0] != tokenizer.bos()) return {};
    for (int64_t chunk = 0; chunk < chunks(); chunk++) tokens[chunk * chunk_tokens] = added[0];
    return {};
}

void CorpusFlags::declare(Flags& flags) {
    flags.text("-f, --file", "FILE", "The text, which is cut into chunks of -c tokens", path);
    flags.value("--chunks", "N", "The most chunks to use (default: all)", [this](const std::string& text) -> Status {
        SKIFF_ASSIGN(chunks, parse_integer(text, -1));
        return chunks == 0 ? Status(fail("at least one chunk is needed")) : Status();
    });
    flags.toggle("--parse-special", "Control tokens that are spelled in the text count as such", parse_special);
}

Result<Corpus> CorpusFlags::read(const Tokenizer& tokenizer, int64_t chunk_tokens) const {
    if (path.empty()) return fail("no text was given: use -f FILE");
    if (chunk_tokens < 4) return fail("a chunk needs at least 4 tokens, but -c is {}", chunk_tokens);
    SKIFF_ASSIGN(std::string text, read_text_file(path));
    if (text.ends_with('\n')) text.pop_back();
    Corpus corpus = {chunk_tokens};
    SKIFF_ASSIGN(corpus.tokens, tokenizer.encode(text, {.parse_special = parse_special}));
    if (corpus.chunks() == 0)
        return fail("{} has {} tokens, fewer than one chunk of {}: give more text or a lower -c", path,
                    corpus.tokens.size(), chunk_tokens);
    corpus.tokens.resize(corpus.chunks() * chunk_tokens);
    corpus.keep_first(chunks);
    SKIFF_TRY(corpus.start_chunks_with_bos(tokenizer));
    return corpus;
}

Status evaluate_corpus(Context& context, const Corpus& corpus, int64_t outputs, const CorpusSink& sink) {
    Progress progress = Progress::of_items("chunks", corpus.chunks());
    progress.update(0);
    for (int64_t index = 0; index < corpus.chunks(); index++) {
        const auto tokens = std::span(corpus.tokens).subspan(index * corpus.chunk_tokens, corpus.chunk_tokens);
        const Chunk chunk = {context.create_sequence(), tokens, outputs};
        int64_t token = (index + 1) * corpus.chunk_tokens - outputs;
        const Status done = context.evaluate({&chunk, 1}, [&](size_t /*chunk*/, std::span<float> row) -> Status {
            SKIFF_TRY(check_signals());
            SKIFF_TRY(check_finite(row));
            return sink(token++, row);
        });
        context.free(chunk.sequence);
        SKIFF_TRY(done);
        progress.update(index + 1);
    }
    return {};
}

}  // namespace skiff::cli
