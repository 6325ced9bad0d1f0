#include "engine/engine.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/job.h"

namespace skiff {

Engine::Engine(std::unique_ptr<Context> context, Tokenizer tokenizer, Speculator speculator)
    : context_(std::move(context)), tokenizer_(std::move(tokenizer)), speculator_(std::move(speculator)) {}

Engine::~Engine() = default;

Result<RequestId> Engine::submit(Request request) {
    const int64_t context_tokens = context_->options().context_tokens;
    const auto vocabulary_size = static_cast<int32_t>(context_->model().vocabulary_size);
    if (request.prompt.empty()) return fail("the prompt is empty");
    if (std::ssize(request.prompt) > context_tokens)
        return fail("the prompt has {} tokens, more than {}", request.prompt.size(), context_->describe_limit());
    SKIFF_TRY(context_->check_tokens(request.prompt));
    if (request.top_log_probabilities.value_or(0) < 0)
        return fail("the number of log probabilities cannot be negative");
    const auto ban = [&](std::span<const Token> tokens) {
        for (const Token token : tokens)
            if (token < vocabulary_size)
                request.sampling.logit_bias.push_back({token, -std::numeric_limits<float>::infinity()});
    };
    ban(tokenizer_.suppressed_tokens());
    if (request.ignore_end_of_generation) ban(tokenizer_.end_of_generation_tokens());
    SKIFF_ASSIGN(Sampler sampler, Sampler::create(request.sampling, vocabulary_size));
    waiting_.push_back(
        std::make_unique<Job>(next_id_, std::move(request), std::move(sampler), tokenizer_, context_tokens));
    return next_id_++;
}

void Engine::cancel(RequestId request) {
    const auto cancel_in = [&](auto& jobs) {
        const auto found = std::ranges::find(jobs, request, &Job::id);
        if (found == jobs.end()) return;
        events_.push_back((*found)->finish(FinishReason::cancelled));
        release(**found);
        jobs.erase(found);
    };
    cancel_in(running_);
    cancel_in(waiting_);
}

Result<int64_t> Engine::save_state(std::span<const Token> tokens, const std::string& path) {
    const SequenceId sequence = context_->reuse_prefix(tokens);
    const int64_t length = context_->length(sequence);
    const Status status = length > 0 ? context_->save_state(sequence, path) : Status();
    context_->retire(sequence);
    SKIFF_TRY(status);
    return length;
}

Result<int64_t> Engine::restore_state(const std::string& path) {
    if (context_->cache().forgets() && context_->options().snapshots == 0)
        return fail("{}: this model keeps a restored state as a snapshot, and the context has room for none", path);
    SKIFF_ASSIGN(const SequenceId sequence, context_->restore_state(path));
    const int64_t length = context_->length(sequence);
    context_->retire(sequence);
    return length;
}

// What the job computed stays for later requests, unless it may be what made the job fail.
void Engine::release(Job& job) {
    if (!job.sequence) return;
    speculator_.forget(*job.sequence);
    if (job.failed())
        context_->free(*job.sequence);
    else
        context_->retire(*job.sequence);
    job.sequence.reset();
}

std::span<const Token> Engine::pending(const Job& job) const {
    return job.tokens().subspan(context_->length(*job.sequence));
}

// A job starts when the next batch has tokens to spare for it, and not sooner, so that it finds the prefixes of those
// before it. The cache must have room for all that is pending, or the job would only be preempted again.
void Engine::admit() {
    const ContextOptions& options = context_->options();
    if (waiting_.empty()) return;
    std::vector<Chunk> all_pending;
    int64_t pending_tokens = 0;
    const auto add = [&](const Job& job) {
        all_pending.push_back({*job.sequence, pending(job)});
        pending_tokens += std::ssize(pending(job));
    };
    for (const auto& job : running_) add(*job);
    while (!waiting_.empty() && std::ssize(running_) < options.sequences &&
           pending_tokens < options.micro_batch_tokens) {
        Job& job = *waiting_.front();
        // The last token is computed in any case, for its logits.
        job.sequence = context_->reuse_prefix(job.tokens().first(job.tokens().size() - 1));
        add(job);
        if (!context_->has_room(all_pending)) return release(job);
        job.start(context_->length(*job.sequence));
        running_.push_back(std::move(waiting_.front()));
        waiting_.pop_front();
    }
}

void Engine::speculate() {
    if (speculator_.empty()) return;
    std::vector<Speculator::Asker> askers;
    for (const auto& job : running_) {
        job->verifier.drop_guesses();
        if (!job->generating() || pending(*job).size() != 1) continue;
        const int64_t room = std::min(job->tokens_left(), context_->cache().tokens_to_snapshot(*job->sequence));
        askers.push_back({{*job->sequence, job->tokens(), room - 1}, &job->verifier});
    }
    speculator_.speculate(*context_, std::move(askers));
}

void Engine::plan_batch() {
    batch_.clear();
    batch_jobs_.clear();
    int64_t budget = context_->options().micro_batch_tokens;
    for (const bool decodes : {true, false}) {
        for (const auto& job : running_) {
            job->reserve_token();
            const std::span<const Token> tokens = pending(*job);
            if ((tokens.size() == 1) != decodes || budget == 0) continue;
            batch_jobs_.push_back(job.get());
            if (const std::span<const Token> run = job->verifier.run(); !run.empty()) {
                batch_.push_back({*job->sequence, run, std::ssize(run), std::ssize(run) - 1});
                budget = std::max<int64_t>(0, budget - std::ssize(run));
                continue;
            }
            const int64_t count =
                std::min<int64_t>({std::ssize(tokens), budget, context_->cache().tokens_to_snapshot(*job->sequence)});
            batch_.push_back({*job->sequence, tokens.first(count), count == std::ssize(tokens) ? 1 : 0});
            budget -= count;
        }
    }
}

// Its pages become idle, so it computes again only those that others have taken by the time it resumes.
void Engine::preempt_youngest() {
    release(*running_.back());
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    preemptions_++;
}

void Engine::fit_batch() {
    plan_batch();
    if (!speculator_.empty() && !context_->has_room(batch_)) {
        for (const auto& job : running_) job->verifier.drop_guesses();
        plan_batch();
    }
    // Idle prefixes count as room. One job always fits, since the cache holds a whole context.
    while (running_.size() > 1 && !context_->has_room(batch_)) {
        preempt_youngest();
        plan_batch();
    }
}

// The cache keeps all of a job's tokens but the last, as after a step without guesses.
Status Engine::drop_wrong_guesses(const Job& job) {
    const int64_t length = std::ssize(job.tokens()) - 1;
    if (job.verifier.run().empty() || job.failed() || context_->length(*job.sequence) <= length) return {};
    return context_->truncate(*job.sequence, length);
}

std::vector<Event> Engine::step() {
    admit();
    speculate();
    fit_batch();
    const Status status = context_->predict(batch_, [this](size_t chunk, const Prediction& prediction) -> Status {
        Job& job = *batch_jobs_[chunk];
        if (!job.finished() && !job.verifier.refuted()) events_.push_back(job.advance(prediction));
        return {};
    });
    for (Job* job : batch_jobs_) {
        const Status outcome = status ? drop_wrong_guesses(*job) : status;
        if (!outcome && !job->finished()) events_.push_back(job->fail(outcome.error()));
        if (job->finished()) release(*job);
    }
    std::erase_if(running_, [](const auto& job) { return job->finished(); });
    return std::exchange(events_, {});
}

}  // namespace skiff
