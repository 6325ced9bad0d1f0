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
    const bool reuse_prefix = request.reuse_prefix;
    waiting_.push_back(
        std::make_unique<Job>(next_id_, std::move(request), std::move(sampler), tokenizer_, context_tokens));
    waiting_.back()->reuse_prefix = reuse_prefix;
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
    const SequenceId sequence = store_.recall(*context_, tokens, context_->reuse_prefix(tokens));
    const int64_t length = context_->length(sequence);
    const Status status = length > 0 ? context_->save_state(sequence, path) : Status();
    context_->retire(sequence);
    SKIFF_TRY(status);
    return length;
}

Result<int64_t> Engine::restore_state(const std::string& path) {
    if (context_->cache().forgets() && context_->options().snapshots == 0)
        return fail("{}: this model keeps a restored state as a snapshot, and the context has room for none", path);
    if (running_.empty()) SKIFF_TRY(context_->recover());
    SKIFF_ASSIGN(const SequenceId sequence, context_->restore_state(path));
    const int64_t length = context_->length(sequence);
    context_->retire(sequence);
    return length;
}

void Engine::forget(std::span<const Token> tokens) {
    context_->free(context_->reuse_prefix(tokens));
    store_.erase(tokens);
}

Status Engine::spill_to(SpillOptions options) {
    // A model that forgets has no other place for what comes back.
    if (context_->cache().forgets() && context_->options().snapshots == 0) return {};
    SKIFF_ASSIGN(store_, PrefixStore::open(*context_, std::move(options)));
    return {};
}

std::vector<RequestProgress> Engine::progress() const {
    std::vector<RequestProgress> all;
    all.reserve(running_.size());
    for (const auto& job : running_) all.push_back({job->id(), job->prompt_tokens(), context_->length(*job->sequence)});
    return all;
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

// Whether a running job is about to compute a page or more of this one's prompt, as with several answers to one.
bool Engine::awaits_prefix(const Job& job) const {
    return job.reuse_prefix && std::ranges::any_of(running_, [&](const auto& other) {
               const int64_t needed = context_->length(*other->sequence) + page_tokens;
               return needed <= std::ssize(other->tokens()) && common_length(job.tokens(), other->tokens()) >= needed;
           });
}

// The cache must have room for all that is pending, or the job would only be preempted again.
bool Engine::place(Job& job, std::vector<Chunk>& all_pending) {
    // The last token is computed in any case, for its logits.
    const std::span<const Token> reusable = job.tokens().first(job.reuse_prefix ? job.tokens().size() - 1 : 0);
    job.sequence = context_->reuse_prefix(reusable);
    all_pending.push_back({*job.sequence, pending(job)});
    if (!context_->has_room(all_pending)) {
        release(job);
        return false;
    }
    job.sequence = store_.recall(*context_, reusable, *job.sequence);
    all_pending.back() = {*job.sequence, pending(job)};
    job.reuse_prefix = true;  // after a preemption
    return true;
}

// Jobs start in order, but for those that wait for a prefix. Their places are kept for them.
void Engine::admit() {
    int64_t places = context_->options().sequences - std::ssize(running_);
    if (waiting_.empty() || places == 0) return;
    std::vector<Chunk> all_pending;
    all_pending.reserve(context_->options().sequences);
    for (const auto& job : running_) all_pending.push_back({*job->sequence, pending(*job)});
    for (auto job = waiting_.begin(); job != waiting_.end() && places > 0; places--) {
        if (awaits_prefix(**job)) {
            ++job;
            continue;
        }
        if (!place(**job, all_pending)) return;
        const auto younger = std::ranges::upper_bound(running_, (*job)->id(), {}, &Job::id);
        running_.insert(younger, std::move(*job));
        job = waiting_.erase(job);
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

// Adds the job's next tokens to the batch, and gives what is left of the budget.
int64_t Engine::plan_chunk(Job& job, int64_t budget) {
    if (budget == 0) return 0;
    batch_jobs_.push_back(&job);
    if (const std::span<const Token> run = job.verifier.run(); !run.empty()) {
        batch_.push_back({*job.sequence, run, std::ssize(run), std::ssize(run) - 1});
        return std::max<int64_t>(0, budget - std::ssize(run));
    }
    const std::span<const Token> tokens = pending(job);
    const int64_t count =
        std::min<int64_t>({std::ssize(tokens), budget, context_->cache().tokens_to_snapshot(*job.sequence)});
    batch_.push_back({*job.sequence, tokens.first(count), count == std::ssize(tokens) ? 1 : 0});
    return budget - count;
}

// Generation comes first, then prompts in order. But up to half of the room goes to the shortest prompt, so that it
// need not wait for the whole of a long one.
void Engine::plan_batch() {
    batch_.clear();
    batch_jobs_.clear();
    prompt_jobs_.clear();
    int64_t budget = context_->options().micro_batch_tokens;
    for (const auto& job : running_) {
        job->reserve_token();
        if (pending(*job).size() == 1)
            budget = plan_chunk(*job, budget);
        else
            prompt_jobs_.push_back(job.get());
    }
    const auto left = [this](const Job* job) -> int64_t { return std::ssize(pending(*job)); };
    const auto shortest = std::ranges::min_element(prompt_jobs_, {}, left);
    if (shortest != prompt_jobs_.begin() && left(prompt_jobs_[0]) > std::max(budget, 2 * left(*shortest))) {
        budget += plan_chunk(**shortest, budget / 2) - budget / 2;
        prompt_jobs_.erase(shortest);
    }
    for (Job* job : prompt_jobs_) budget = plan_chunk(*job, budget);
}

// Its pages become idle, so it computes again only those that others have taken by the time it resumes.
void Engine::preempt_youngest() {
    release(*running_.back());
    const auto younger = std::ranges::upper_bound(waiting_, running_.back()->id(), {}, &Job::id);
    waiting_.insert(younger, std::move(running_.back()));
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

// A lost device took a part of every running job with it. The waiting ones go on if it can be reached again.
void Engine::restore_devices() {
    const auto fail_all = [this](auto& jobs, const Error& error) {
        for (const auto& job : jobs) {
            events_.push_back(job->fail(error));
            release(*job);
        }
        jobs.clear();
    };
    const Status intact = context_->check_intact();
    if (intact) return;
    fail_all(running_, intact.error());
    if (waiting_.empty()) return;
    if (const Status recovered = context_->recover(); !recovered) fail_all(waiting_, recovered.error());
}

std::vector<Event> Engine::step() {
    restore_devices();
    admit();
    speculate();
    fit_batch();
    store_.make_way(*context_, batch_);
    for (Job* job : batch_jobs_) job->start(context_->length(*job->sequence));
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
