#include <algorithm>
#include <cmath>

#include "base/files.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/corpus/corpus.h"
#include "cli/model_source.h"
#include "cli/rewrite/output.h"
#include "engine/matrix_inputs.h"
#include "engine/sizing.h"
#include "engine/trace.h"
#include "engine/vocabulary.h"

namespace skiff::cli {
namespace {

class Collector {
public:
    explicit Collector(std::vector<MatrixInputs> inputs) : inputs_(std::move(inputs)) {
        for (const MatrixInputs& matrix : inputs_) {
            Totals& totals = totals_[matrix.weight];
            totals.sums.resize(matrix.matrices * matrix.columns);
            totals.counts.resize(matrix.matrices);
        }
    }

    void add(std::span<const float> row) {
        for (const MatrixInputs& matrix : inputs_) {
            Totals& totals = totals_[matrix.weight];
            for (int64_t use = 0; use < matrix.uses; use++) {
                const int64_t index =
                    matrix.experts_at ? std::lround(row[*matrix.experts_at + use]) : use % matrix.matrices;
                totals.counts.at(index)++;
                const float* values = &row[matrix.first + use * matrix.stride];
                double* sums = &totals.sums[index * matrix.columns];
                for (int64_t i = 0; i < matrix.columns; i++) sums[i] += static_cast<double>(values[i]) * values[i];
            }
        }
    }

    quantize::Importance result() const {
        quantize::Importance importance;
        int64_t unseen = 0;
        for (const auto& [name, totals] : totals_) {
            importance.entries[name] = {{totals.sums.begin(), totals.sums.end()},
                                        {totals.counts.begin(), totals.counts.end()}};
            unseen += std::ranges::count(totals.counts, 0);
        }
        if (unseen > 0)
            log_message(LogLevel::warning, "no token reached {} of the experts' matrices: more text would help",
                        unseen);
        return importance;
    }

private:
    struct Totals {
        std::vector<double> sums;
        std::vector<int64_t> counts;
    };

    std::vector<MatrixInputs> inputs_;
    std::map<std::string, Totals> totals_;
};

class ImatrixCommand : public Command {
public:
    void declare(Flags& flags) override {
        corpus_flags_.declare(flags);
        flags.text("-o, --output-file, --output", "FILE", "The file to write (default: imatrix.gguf)", output_);
        flags.toggle("--process-output", "Measure the output matrix too", with_output_);
        flags.ignore("--no-ppl");
        source_.declare(flags);
        context_flags_.declare(flags);
        flags.set_footer(
            "A chunk has 512 tokens unless -c says otherwise. Give the result to 'skiff quantize --imatrix'.");
    }

    Status run() override {
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        std::vector<std::string> inputs = files_of(file, source_.path);
        inputs.push_back(corpus_flags_.path);
        SKIFF_TRY(check_not_an_input(output_, inputs));
        SKIFF_ASSIGN(ContextOptions options, context_flags_.resolve());
        if (options.context_tokens == 0) options.context_tokens = CorpusFlags::default_chunk_tokens;
        SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer(file));
        SKIFF_ASSIGN(const Corpus corpus, corpus_flags_.read(tokenizer, options.context_tokens));
        SKIFF_TRY(AtomicFile::create(output_));  // a wrong path shows now, and not after the work

        SKIFF_TRY(check_options(options));
        SKIFF_ASSIGN(TracedModel traced, trace_file(file, {options.key_format, options.value_format}));
        SKIFF_ASSIGN(std::vector<MatrixInputs> matrices, expose_matrix_inputs(traced, file, with_output_));
        SKIFF_ASSIGN(const std::unique_ptr<Context> context, Context::load(file, options, std::move(traced)));
        Collector collector(std::move(matrices));
        SKIFF_TRY(evaluate_corpus(*context, corpus, corpus.chunk_tokens, [&](int64_t /*token*/, auto row) {
            collector.add(row);
            return Status();
        }));

        quantize::Importance importance = collector.result();
        importance.datasets = {corpus_flags_.path};
        importance.chunks = corpus.chunks();
        importance.chunk_tokens = corpus.chunk_tokens;
        const DeferSignals deferred;  // so that no partial file stays behind
        SKIFF_TRY(quantize::write_importance(output_, importance));
        std::fputs(fmt::format("{}: {} tensors, from {} tokens\n", printable(output_), importance.entries.size(),
                               corpus.tokens.size())
                       .c_str(),
                   stderr);
        return {};
    }

private:
    ModelSource source_;
    ContextFlags context_flags_;
    CorpusFlags corpus_flags_;
    std::string output_ = "imatrix.gguf";
    bool with_output_ = false;
};

}  // namespace

std::unique_ptr<Command> make_imatrix_command() { return std::make_unique<ImatrixCommand>(); }

}  // namespace skiff::cli
