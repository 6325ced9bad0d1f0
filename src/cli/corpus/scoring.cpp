#include "cli/corpus/scoring.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/byte_order.h"
#include "base/numeric.h"
#include "gguf/layout.h"

namespace skiff::cli {
namespace {

constexpr std::string_view magic = "_logits_";
constexpr int64_t header_bytes = 20, codes_at = 8;
// Below the likeliest token, in nats. llama-perplexity keeps 16, which understates the loss on surprising tokens.
constexpr float recorded_range = 32;

void fill_record(std::span<const float> logits, float highest, float normalizer, std::byte* record) {
    const float lowest = std::max(*std::min_element(logits.begin(), logits.end()), highest - recorded_range);
    const float step = (highest - lowest) / UINT16_MAX, inverse = step > 0 ? 1 / step : 0;
    store_little(record, step);
    store_little(record + 4, lowest - normalizer);
    for (size_t i = 0; i < logits.size(); i++) {
        const float code = std::clamp((logits[i] - lowest) * inverse + 0.5f, 0.0f, float{UINT16_MAX});
        store_little(record + codes_at + 2 * i, static_cast<uint16_t>(code));
    }
}

// The sum is of p log(p / q) - p + q, whose last terms cancel over the vocabulary. With them no term is negative, and
// neither the record's rounding nor the tokens under its floor shift the result to first order.
void compare(std::span<const float> logits, float normalizer, size_t top, Token next, const std::byte* record,
             Score& score) {
    const auto step = load_little<float>(record), floor = load_little<float>(record + 4);
    const auto code_of = [&](size_t token) { return load_little<uint16_t>(record + codes_at + 2 * token); };
    uint16_t highest = 0;
    for (size_t token = 0; token < logits.size(); token++) {
        const uint16_t code = code_of(token);
        highest = std::max(highest, code);
        const float base = floor + step * static_cast<float>(code), own = logits[token] - normalizer;
        if (code == 0 && own <= base) continue;
        const double p = std::exp(base), q = std::exp(own);
        score.divergence += p * (base - own) - p + q;
    }
    score.base_loss = -(floor + step * static_cast<float>(code_of(next)));
    score.same_top = code_of(top) == highest;
}

struct Estimate {
    double mean;
    double error;
};

Estimate estimate(std::span<const Score> scores, double (*figure)(const Score&)) {
    const auto count = static_cast<double>(scores.size());
    double sum = 0, squares = 0;
    for (const Score& score : scores) sum += figure(score);
    for (const Score& score : scores) squares += std::pow(figure(score) - sum / count, 2);
    return {sum / count, std::sqrt(squares / count / (count - 1))};
}

Estimate exponential(Estimate of) { return {std::exp(of.mean), std::exp(of.mean) * of.error}; }

}  // namespace

int64_t record_bytes(int64_t vocabulary_size) { return codes_at + 2 * round_up(vocabulary_size, 2); }

std::string base_run_header(const Corpus& corpus, int64_t vocabulary_size) {
    std::string header(magic);
    for (const int64_t size : {corpus.chunk_tokens, vocabulary_size, corpus.chunks()})
        gguf::append_number<int32_t>(header, size);
    for (const Token token : corpus.tokens) gguf::append_number(header, token);
    return header;
}

Result<BaseRun> BaseRun::open(const std::string& path) {
    SKIFF_ASSIGN(const auto file, MappedFile::open(path));
    const std::span<const std::byte> bytes = file->bytes();
    if (std::ssize(bytes) < header_bytes || !gguf::as_text(bytes).starts_with(magic))
        return fail("{} is not a base run: make one with --kl-divergence-base FILE and no --kl-divergence", path);
    BaseRun run = {{load_little<int32_t>(&bytes[8])}, load_little<int32_t>(&bytes[12])};
    const int64_t chunks = load_little<int32_t>(&bytes[16]), tokens = chunks * run.corpus.chunk_tokens;
    if (run.corpus.chunk_tokens < 4 || run.vocabulary_size < 1 || chunks < 1)
        return fail("{} has a damaged header", path);
    const auto records = checked_multiply(chunks * scored_in_chunk(run.corpus), record_bytes(run.vocabulary_size));
    const int64_t rest = std::ssize(bytes) - header_bytes;
    if (tokens > rest / 4 || records != rest - 4 * tokens)
        return fail("{} is cut short or damaged: its size does not fit its {} chunks", path, chunks);
    run.corpus.tokens.resize(tokens);
    for (int64_t i = 0; i < tokens; i++) run.corpus.tokens[i] = load_little<Token>(&bytes[header_bytes + 4 * i]);
    run.records = SharedBytes::in_file(file, header_bytes + 4 * tokens, *records);
    return run;
}

Score score_prediction(std::span<const float> logits, Token next, std::byte* record_to_fill,
                       const std::byte* base_record) {
    const size_t top = std::max_element(logits.begin(), logits.end()) - logits.begin();
    const float highest = logits[top];
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - highest);
    const double normalizer = highest + std::log(total);
    Score score = {.loss = normalizer - logits[next]};
    if (record_to_fill) fill_record(logits, highest, static_cast<float>(normalizer), record_to_fill);
    if (base_record) compare(logits, static_cast<float>(normalizer), top, next, base_record, score);
    return score;
}

std::string report_scores(std::span<const Score> scores, bool has_base) {
    std::string text = fmt::format("{:<22}{}\n", "tokens scored", scores.size());
    const auto add = [&](std::string_view name, Estimate value, int digits) {
        text += fmt::format("{:<22}{:.{}f} +/- {:.{}f}\n", name, value.mean, digits, value.error, digits);
    };
    add("perplexity", exponential(estimate(scores, [](const Score& s) { return s.loss; })), 4);
    if (!has_base) return text;
    add("base perplexity", exponential(estimate(scores, [](const Score& s) { return s.base_loss; })), 4);
    add("perplexity ratio", exponential(estimate(scores, [](const Score& s) { return s.loss - s.base_loss; })), 5);
    add("KL divergence", estimate(scores, [](const Score& s) { return s.divergence; }), 6);
    std::vector<double> sorted;
    sorted.reserve(scores.size());
    for (const Score& score : scores) sorted.push_back(score.divergence);
    std::ranges::sort(sorted);
    for (const auto& [name, percent] : {std::pair("  median", 50), {"  99th percentile", 99}, {"  maximum", 100}})
        text += fmt::format("{:<22}{:.6f}\n", name, sorted[ceil_div(std::ssize(sorted) * percent, 100) - 1]);
    add("same top token, %", estimate(scores, [](const Score& s) { return s.same_top ? 100.0 : 0.0; }), 2);
    return text;
}

}  // namespace skiff::cli
