#include "cli/bench/workload.h"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace skiff::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t profiled_generation_steps = 8;

// An activation that is not finite spoils the whole row, so one value tells of it at no cost to the timing.
Status check_first_logit(size_t /*chunk*/, std::span<float> logits) {
    return std::isfinite(logits[0]) ? Status() : check_finite(logits);
}

}  // namespace

std::vector<Token> bench_tokens(int64_t sequence, int64_t begin, int64_t end, int64_t vocabulary_size) {
    std::vector<Token> tokens;
    for (int64_t position = begin; position < end; ++position) {
        uint64_t bits = (static_cast<uint64_t>(sequence) << 32) + position + 1;
        for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 32)) * 0x9E3779B97F4A7C15;
        tokens.push_back(static_cast<Token>((bits >> 32) % vocabulary_size));
    }
    return tokens;
}

double generation_bytes(const Case& job, int64_t sequences, const Traffic& traffic) {
    double bytes = 0;
    for (int64_t length = job.depth + job.prompt; length < job.end();) {
        length = std::min(length + job.step, job.end());
        bytes += static_cast<double>(traffic.weight_bytes + sequences * traffic.sequence_bytes(length));
    }
    return bytes;
}

Workload::Workload(Context& context, int64_t sequences) : context_(context), tokens_(sequences) {
    for (int64_t i = 0; i < sequences; ++i) chunks_.push_back({context.create_sequence()});
}

Status Workload::move_to(int64_t depth) {
    for (int64_t i = 0; i < std::ssize(chunks_); ++i) {
        const SequenceId sequence = chunks_[i].sequence;
        const int64_t length = context_.cache().restorable_length(sequence, std::min(context_.length(sequence), depth));
        SKIFF_TRY(context_.truncate(sequence, length));
        const std::vector<Token> tokens = bench_tokens(i, length, depth, context_.model().vocabulary_size);
        const Chunk chunk = {sequence, tokens, 0};
        if (length < depth) SKIFF_TRY(context_.evaluate({&chunk, 1}, check_first_logit));
        context_.snapshot(sequence);
    }
    return context_.finish();
}

Status Workload::start(const Case& job) {
    for (int64_t i = 0; i < std::ssize(tokens_); ++i) {
        tokens_[i] = bench_tokens(i, job.depth, job.end(), context_.model().vocabulary_size);
    }
    taken_ = 0;
    return move_to(job.depth);
}

std::span<const Chunk> Workload::take(int64_t count, int64_t outputs) {
    for (size_t i = 0; i < chunks_.size(); ++i) {
        chunks_[i].tokens = std::span(tokens_[i]).subspan(taken_, count);
        chunks_[i].outputs = outputs;
    }
    taken_ += count;
    return chunks_;
}

Status Workload::advance(int64_t count, int64_t outputs, const LogitsSink& sink) {
    return count > 0 ? context_.evaluate(take(count, outputs), sink) : Status();
}

Status Workload::warm_up(const Case& job) {
    SKIFF_TRY(start(job));
    SKIFF_TRY(advance(job.prompt, 1, check_first_logit));
    for (const int64_t count : {std::min(job.step, job.generated), job.generated % job.step}) {
        SKIFF_TRY(advance(count, count, check_first_logit));
    }
    return {};
}

Result<int64_t> Workload::time_once(const Case& job, std::vector<Observation>& last_logits) {
    SKIFF_TRY(start(job));
    // The last step's rows are read whole. The device is idle meanwhile, and the clock is stopped.
    Clock::duration paused{};
    const LogitsSink spot_check = check_first_logit;
    const LogitsSink full_check = [&](size_t chunk, std::span<float> logits) {
        const Clock::time_point begin = Clock::now();
        for (Observation& kept : last_logits) {
            if (std::cmp_equal(kept.sequence, chunk)) kept.logits.assign(logits.begin(), logits.end());
        }
        Status status = check_finite(logits);
        paused += Clock::now() - begin;
        return status;
    };

    const Clock::time_point begin = Clock::now();
    SKIFF_TRY(advance(job.prompt, 1, job.generated == 0 ? full_check : spot_check));
    for (int64_t left = job.generated; left > 0; left -= job.step) {
        const int64_t count = std::min(left, job.step);
        SKIFF_TRY(advance(count, count, count == left ? full_check : spot_check));
    }
    return std::chrono::nanoseconds(Clock::now() - begin - paused).count();
}

Result<Timing> Workload::time(const Case& job, int64_t repetitions) {
    Timing timing;
    timing.last_logits.push_back({0, job.end()});
    if (chunks_.size() > 1) timing.last_logits.push_back({std::ssize(chunks_) - 1, job.end()});
    for (int64_t i = 0; i < repetitions; ++i) {
        SKIFF_ASSIGN(timing.nanoseconds.emplace_back(), time_once(job, timing.last_logits));
    }
    return timing;
}

Result<std::vector<ProfiledStep>> Workload::profile(const Case& job) {
    SKIFF_TRY(start(job));
    const int64_t step_limit = std::min(context_.options().batch_tokens, context_.options().micro_batch_tokens);
    std::vector<ProfiledStep> steps;
    // Each call to the context is kept to one step, so that the sizes that its kernels saw are known.
    const auto profile_batch = [&](int64_t count, int64_t outputs) -> Status {
        std::span<const Chunk> rest = take(count, outputs);
        while (!rest.empty()) {
            const int64_t group = std::clamp<int64_t>(step_limit / count, 1, std::ssize(rest));
            ProfiledStep& step = steps.emplace_back();
            step.size = {group * count, group, group * outputs, count};
            step.cached_tokens = group * (job.depth + static_cast<int64_t>(taken_));
            SKIFF_ASSIGN(step.kernels, context_.profile(rest.first(group)));
            rest = rest.subspan(group);
        }
        return {};
    };

    for (int64_t left = job.prompt; left > 0; left -= step_limit) {
        SKIFF_TRY(profile_batch(std::min(left, step_limit), left <= step_limit ? 1 : 0));
    }
    const int64_t step = std::min(job.step, step_limit);
    for (int64_t i = 0; i < std::min(job.generated / step, profiled_generation_steps); ++i) {
        SKIFF_TRY(profile_batch(step, step));
    }
    return steps;
}

}  // namespace skiff::cli
