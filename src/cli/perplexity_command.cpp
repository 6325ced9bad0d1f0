#include <algorithm>
#include <cmath>

#include "base/files.h"
#include "base/thread_pool.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/corpus/scoring.h"
#include "cli/model_source.h"
#include "cli/rewrite/output.h"
#include "engine/vocabulary.h"

namespace skiff::cli {
namespace {

// A softmax over a whole vocabulary takes one core longer than a GPU takes for the token, so rows wait to be scored
// together.
class Scorer {
public:
    Scorer(ThreadPool& pool, int64_t vocabulary_size, const BaseRun* base, AtomicFile* saved)
        : pool_(pool), width_(vocabulary_size), record_bytes_(record_bytes(width_)), base_(base), saved_(saved) {}

    Status add(std::span<const float> logits, Token next) {
        rows_.insert(rows_.end(), logits.begin(), logits.end());
        next_.push_back(next);
        return std::ssize(next_) < std::min(4 * pool_.size(), 256) ? Status() : flush();
    }

    Status flush() {
        const int64_t done = std::ssize(scores_), count = std::ssize(next_);
        scores_.resize(done + count);
        std::vector<std::byte> records(saved_ ? count * record_bytes_ : 0);
        const SharedBytes base =
            base_ ? base_->records.slice(done * record_bytes_, count * record_bytes_) : SharedBytes();
        pool_.for_each(count, [&](int64_t row, int /*thread*/) {
            scores_[done + row] = score_prediction(std::span(rows_).subspan(row * width_, width_), next_[row],
                                                   saved_ ? &records[row * record_bytes_] : nullptr,
                                                   base_ ? &base.bytes[row * record_bytes_] : nullptr);
        });
        base.release();
        rows_.clear();
        next_.clear();
        for (const Score& score : std::span(scores_).last(count))
            if (!std::isfinite(score.divergence + score.base_loss)) return fail("the base run's file is damaged");
        return saved_ ? saved_->write(records) : Status();
    }

    const std::vector<Score>& scores() const { return scores_; }

private:
    ThreadPool& pool_;
    int64_t width_;
    int64_t record_bytes_;
    const BaseRun* base_;
    AtomicFile* saved_;
    std::vector<float> rows_;
    std::vector<Token> next_;
    std::vector<Score> scores_;
};

class PerplexityCommand : public Command {
public:
    void declare(Flags& flags) override {
        corpus_flags_.declare(flags);
        flags.text("--save-all-logits, --kl-divergence-base", "FILE",
                   "Save this run as a base for others; with --kl-divergence, the base to read", base_path_);
        flags.toggle("--kl-divergence", "Compare with the base run, on its text", compare_);
        source_.declare(flags);
        context_flags_.declare(flags);
        flags.set_footer("A chunk has 512 tokens unless -c says otherwise, and its second half is scored.");
    }

    Status run() override {
        if (compare_ && base_path_.empty()) return fail("--kl-divergence needs --kl-divergence-base FILE");
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_ASSIGN(const Corpus corpus, read_corpus(file));
        if (corpus.chunks() * scored_in_chunk(corpus) < 2) return fail("one token is too few to score: give more text");
        const bool saves = !compare_ && !base_path_.empty();
        if (saves) {
            std::vector<std::string> inputs = files_of(file, source_.path);
            inputs.push_back(corpus_flags_.path);
            SKIFF_TRY(check_not_an_input(base_path_, inputs));
        }
        context_flags_.options.context_tokens = corpus.chunk_tokens;
        SKIFF_ASSIGN(const std::unique_ptr<Context> context, context_flags_.load(file));
        const int64_t vocabulary_size = context->model().vocabulary_size;
        if (base_ && base_->vocabulary_size != vocabulary_size)
            return fail("{} is of a model with {} tokens, but this one has {}", base_path_, base_->vocabulary_size,
                        vocabulary_size);

        const DeferSignals deferred;  // so that no partial file stays behind
        std::optional<AtomicFile> saved;
        if (saves) {
            SKIFF_ASSIGN(AtomicFile created, AtomicFile::create(base_path_));
            const std::string header = base_run_header(corpus, vocabulary_size);
            SKIFF_TRY(saved.emplace(std::move(created)).write(std::as_bytes(std::span(header))));
        }
        SKIFF_ASSIGN(const std::unique_ptr<ThreadPool> pool, ThreadPool::create(context_flags_.options.threads));
        Scorer scorer(*pool, vocabulary_size, base_ ? &*base_ : nullptr, saved ? &*saved : nullptr);
        SKIFF_TRY(evaluate_corpus(*context, corpus, scored_in_chunk(corpus) + 1, [&](int64_t token, auto logits) {
            const bool ends_chunk = (token + 1) % corpus.chunk_tokens == 0;
            return ends_chunk ? scorer.flush() : scorer.add(logits, corpus.tokens[token + 1]);
        }));
        if (saved) SKIFF_TRY(saved->commit());
        return print(report_scores(scorer.scores(), compare_));
    }

private:
    Result<Corpus> read_corpus(const ModelFile& file) {
        SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer(file));
        const int64_t given = context_flags_.options.context_tokens;
        if (!compare_) return corpus_flags_.read(tokenizer, given > 0 ? given : CorpusFlags::default_chunk_tokens);
        SKIFF_ASSIGN(base_, BaseRun::open(base_path_));
        Corpus corpus = base_->corpus;
        if (given > 0 && given != corpus.chunk_tokens)
            return fail("-c is {}, but the chunks of {} have {} tokens", given, base_path_, corpus.chunk_tokens);
        corpus.keep_first(corpus_flags_.chunks);
        // llama-perplexity saves the tokens as they were before BOS took its place.
        SKIFF_TRY(corpus.start_chunks_with_bos(tokenizer));
        if (corpus_flags_.path.empty()) return corpus;
        SKIFF_ASSIGN(Corpus text, corpus_flags_.read(tokenizer, corpus.chunk_tokens));
        text.keep_first(corpus.chunks());
        if (text.tokens != corpus.tokens)
            return fail("{} was made from other tokens than those of {}: leave out -f to use its own", base_path_,
                        corpus_flags_.path);
        return corpus;
    }

    ModelSource source_;
    ContextFlags context_flags_;
    CorpusFlags corpus_flags_;
    std::string base_path_;
    bool compare_ = false;
    std::optional<BaseRun> base_;
};

}  // namespace

std::unique_ptr<Command> make_perplexity_command() { return std::make_unique<PerplexityCommand>(); }

}  // namespace skiff::cli
