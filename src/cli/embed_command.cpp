// `embed`, and `rerank`, which is the same with the pooling settled.
#include <algorithm>
#include <chrono>

#include "base/log.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/context_flags.h"
#include "cli/embed/report.h"
#include "cli/model_source.h"
#include "cli/run/prompt_flags.h"
#include "engine/embedder.h"
#include "engine/vocabulary.h"

namespace skiff::cli {
namespace {

std::vector<std::string_view> cut(std::string_view text, std::string_view separator) {
    std::vector<std::string_view> parts;
    for (size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
        std::string_view& part = parts.emplace_back(text.substr(0, end));
        if (separator == "\n" && part.ends_with('\r')) part.remove_suffix(1);
        text.remove_prefix(end + separator.size());
    }
    parts.push_back(text);
    return parts;
}

template <class Enum, class Target>
Flag::Setter choosing(Target& target, std::vector<std::string_view> names) {
    return [&target, names = std::move(names)](const std::string& text) -> Status {
        SKIFF_ASSIGN(const size_t index, parse_choice(text, names));
        target = static_cast<Enum>(index);
        return {};
    };
}

class EmbedCommand : public Command {
public:
    explicit EmbedCommand(std::optional<Pooling> pooling) : pooling_(pooling) {}

    void declare(Flags& flags) override {
        declare_input(flags);
        declare_output(flags);
        source_.declare(flags);
        context_flags_.options.sequences = embedding_sequences;
        context_flags_.declare(flags);
        flags.integer("-np, --parallel", "The most texts in one step", context_flags_.options.sequences, 1);
        flags.ignore("--no-warmup");
    }

    Status run() override {
        if (prompt_.has_text_and_file()) return fail("give only one of -p and -f");
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_ASSIGN(EmbeddingSettings settings, EmbeddingSettings::read(file, pooling_));
        if ((query_ || top_n_ > 0) && settings.pooling != Pooling::rank)
            return fail("--query and --top-n need a reranker, and --pooling rank");
        SKIFF_ASSIGN(const std::string prompt, prompt_.read_prompt());
        SKIFF_ASSIGN(Tokenizer tokenizer, load_tokenizer(file));
        settings.prepare(context_flags_.options);
        SKIFF_ASSIGN(std::unique_ptr<Context> context, context_flags_.load(file));
        Embedder embedder(std::move(context), std::move(tokenizer), std::move(settings));

        const std::vector<std::string_view> texts = cut(prompt, prompt_.unescaped(separator_));
        SKIFF_ASSIGN(const std::vector<JoinedTexts> inputs, tokenize(embedder, texts));
        const auto start = std::chrono::steady_clock::now();
        SKIFF_ASSIGN(std::vector<std::vector<float>> results, embedder.embed(inputs));
        log_speed(inputs, std::chrono::steady_clock::now() - start);
        return print_report(make_report(embedder, texts, results), format_);
    }

private:
    void declare_input(Flags& flags) {
        prompt_.declare_text(flags, "The texts, one on each line");
        flags.text("--embd-separator", "TEXT", R"(What parts the texts (default: \n))", separator_);
        flags.text("--cls-separator", "TEXT", R"(For scores: what parts a query from its document (default: \t))",
                   pair_separator_);
        flags.text("--query", "TEXT", "For scores: one query, for which every text is a document", query_);
        flags.toggle("--no-parse-special", "Leave spelled control tokens as text", parse_special_, false);
        flags.toggle("--verbose-prompt", "Show each text's tokens, on standard error", show_tokens_);
    }

    void declare_output(Flags& flags) {
        flags.group("Results");
        flags.value("--pooling", "TYPE", "none, mean, cls, last or rank (default: the model's; for rerank, rank)",
                    choosing<Pooling>(pooling_, {pooling_names.begin(), pooling_names.end()}));
        flags.value("--attention", "TYPE", "causal or non-causal (default: the model's)",
                    choosing<bool>(context_flags_.options.task.causal, {"non-causal", "causal"}));
        flags.value("--embd-normalize", "N",
                    "-1 for none, 0 for the range of int16, or a p-norm (default: the model's)",
                    [this](const std::string& text) -> Status {
                        SKIFF_ASSIGN(norm_, parse_integer(text, no_norm));
                        return {};
                    });
        flags.value("--embd-output-format", "FORM", "array, json, json+ or raw (default: a summary for reading)",
                    choosing<EmbeddingFormat>(format_, {"array", "json", "json+", "raw"}));
        flags.integer("--top-n", "For scores: show this many, the best first; 0 shows all, in order", top_n_, 0);
    }

    Result<std::vector<JoinedTexts>> tokenize(const Embedder& embedder, std::span<const std::string_view> texts) const {
        const std::string query = prompt_.unescaped(query_.value_or("")),
                          separator = prompt_.unescaped(pair_separator_);
        std::vector<JoinedTexts> inputs;
        for (const std::string_view text : texts) {
            const std::vector<std::string_view> parts = query_ ? std::vector<std::string_view>{query, text}
                                                        : embedder.settings().pooling == Pooling::rank
                                                            ? cut(text, separator)
                                                            : std::vector{text};
            Result<JoinedTexts> input = embedder.tokenize(parts, parse_special_);
            if (!input) return input.error().within(fmt::format("input {}", inputs.size()));
            if (show_tokens_) show(embedder.tokenizer(), inputs.size(), input->tokens);
            inputs.push_back(*std::move(input));
        }
        return inputs;
    }

    static void show(const Tokenizer& tokenizer, size_t index, std::span<const Token> tokens) {
        fmt::print(stderr, "input {}: {} tokens\n", index, tokens.size());
        for (const Token token : tokens)
            fmt::print(stderr, "{:6} -> '{}'\n", token, printable(tokenizer.bytes(token, ControlTokens::shown)));
    }

    static void log_speed(std::span<const JoinedTexts> inputs, std::chrono::duration<double> time) {
        size_t tokens = 0;
        for (const JoinedTexts& input : inputs) tokens += input.tokens.size();
        log_message(LogLevel::info, "{} texts, {} tokens in {:.3f} s: {:.0f} tokens/s", inputs.size(), tokens,
                    time.count(), static_cast<double>(tokens) / time.count());
    }

    EmbeddingReport make_report(const Embedder& embedder, std::span<const std::string_view> texts,
                                std::span<std::vector<float>> results) const {
        const EmbeddingSettings& settings = embedder.settings();
        const int norm = norm_.value_or(settings.norm);
        EmbeddingReport report = {{}, settings.pooling, settings.labels, norm == int16_norm};
        for (size_t i = 0; i < results.size(); i++) {
            for (std::span<float> rest = results[i]; !rest.empty(); rest = rest.subspan(embedder.width())) {
                const std::span<float> row = rest.first(embedder.width());
                normalize(row, norm);
                report.rows.push_back({report.rows.size(), row, texts[i]});
            }
        }
        if (top_n_ > 0) {
            std::ranges::stable_sort(report.rows, std::greater(), [](const auto& row) { return row.values[0]; });
            report.rows.resize(std::min(top_n_, report.rows.size()));
        }
        return report;
    }

    ModelSource source_;
    ContextFlags context_flags_;
    PromptFlags prompt_;
    std::string separator_ = "\n", pair_separator_ = "\t";
    std::optional<std::string> query_;
    bool parse_special_ = true;
    bool show_tokens_ = false;

    std::optional<Pooling> pooling_;
    std::optional<int> norm_;
    EmbeddingFormat format_ = EmbeddingFormat::readable;
    size_t top_n_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_embed_command() { return std::make_unique<EmbedCommand>(std::nullopt); }
std::unique_ptr<Command> make_rerank_command() { return std::make_unique<EmbedCommand>(Pooling::rank); }

}  // namespace skiff::cli
