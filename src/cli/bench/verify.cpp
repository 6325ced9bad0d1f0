#include "cli/bench/verify.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace skiff::cli {
namespace {

double mean(std::span<const float> values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

double relative_error(std::span<const float> actual, std::span<const float> expected) {
    SKIFF_ASSERT(actual.size() == expected.size());
    const double actual_mean = mean(actual);
    const double expected_mean = mean(expected);
    double distance = 0;
    double norm = std::numeric_limits<float>::min();
    for (size_t i = 0; i < actual.size(); ++i) {
        const double wanted = expected[i] - expected_mean;
        const double difference = actual[i] - actual_mean - wanted;
        distance += difference * difference;
        norm += wanted * wanted;
    }
    return std::sqrt(distance / norm);
}

Result<PlainLogits> PlainLogits::compute(const ModelFile& file, ContextOptions options,
                                         std::span<const Timing> timings) {
    PlainLogits plain;
    for (const Timing& timing : timings) {
        for (const Observation& seen : timing.last_logits) plain.rows_[seen.sequence].try_emplace(seen.length);
    }
    options.reference_kernels = true;
    options.sequences = 1;
    options.cache_tokens = options.context_tokens;
    SKIFF_ASSIGN(const std::unique_ptr<Context> context, Context::load(file, options));

    for (auto& [index, rows] : plain.rows_) {
        const SequenceId sequence = context->create_sequence();
        for (auto& [length, row] : rows) {
            const std::vector<Token> tokens =
                bench_tokens(index, context->length(sequence), length, context->model().vocabulary_size);
            const Chunk chunk = {sequence, tokens, 1};
            SKIFF_TRY(context->evaluate({&chunk, 1}, [&kept = row](size_t /*chunk*/, std::span<float> logits) {
                kept.assign(logits.begin(), logits.end());
                return check_finite(logits);
            }));
        }
        context->free(sequence);
    }
    return plain;
}

double PlainLogits::error_of(const Timing& timing) const {
    double error = 0;
    for (const Observation& seen : timing.last_logits) {
        error = std::max(error, relative_error(seen.logits, rows_.at(seen.sequence).at(seen.length)));
    }
    return error;
}

}  // namespace skiff::cli
