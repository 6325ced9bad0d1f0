// Generates text for many requests at once.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/context.h"
#include "engine/log_probabilities.h"
#include "engine/prefix_store.h"
#include "engine/sampler.h"
#include "engine/speculation/speculator.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer.h"

namespace skiff {

using RequestId = int64_t;

struct Request {
    std::vector<Token> prompt;  // all of it: the engine finds the part that is cached
    SamplingParams sampling;
    int64_t max_tokens = -1;  // negative: no limit
    std::vector<std::string> stop_strings;
    bool ignore_end_of_generation = false;  // such tokens are never chosen
    ControlTokens control_tokens = ControlTokens::hidden;
    // For a ReplyParser: the text spells these control tokens, and channels stay as the model writes them.
    std::optional<std::vector<Token>> markers;
    std::shared_ptr<const Grammar> grammar;
    std::optional<int32_t> top_log_probabilities;  // asks for each token's, and for those of this many of the likeliest
    bool reuse_prefix = true;                      // otherwise all of the prompt is computed
};

enum class FinishReason { end_of_generation, stop_string, max_tokens, context_full, cancelled, error };

struct Completion {
    FinishReason reason = FinishReason::error;
    Status status;            // the error, if that is the reason
    std::string stop_string;  // likewise
    int64_t prompt_tokens = 0;
    int64_t cached_tokens = 0;  // of the prompt, which were not computed again
    int64_t generated_tokens = 0;
    int64_t drafted_tokens = 0;     // guesses that were checked
    int64_t accepted_tokens = 0;    // those that were right
    double prompt_seconds = 0;      // from its first step to the first token
    double generation_seconds = 0;  // from the first token to the last
};

struct Event {
    RequestId request = 0;
    std::optional<Token> token;                         // the one just generated
    std::string text;                                   // valid UTF-8 that is now certain; often empty
    std::optional<Completion> completion;               // in a request's last event
    std::optional<LogProbabilities> log_probabilities;  // of `token`, if the request asks for them
};

// Of a request that has a place in the cache.
struct RequestProgress {
    RequestId request = 0;
    int64_t prompt_tokens = 0;
    int64_t held_tokens = 0;  // of the prompt and the answer
};

// One thread at a time: call step() until idle(), and submit or cancel between steps.
class Engine {
public:
    Engine(std::unique_ptr<Context> context, Tokenizer tokenizer, Speculator speculator = {});
    ~Engine();

    const Context& context() const { return *context_; }
    const Tokenizer& tokenizer() const { return tokenizer_; }

    // Refuses an empty prompt, one longer than the context, unknown tokens and bad sampling settings.
    Result<RequestId> submit(Request request);
    // Frees the request's room at once; the next step gives its last event. A finished request is left alone.
    void cancel(RequestId request);

    // Runs one batch: a token and its draft for each request that is generating, then prompts as far as the batch has
    // room. A request gets an event for each of its tokens.
    // A failure ends the requests that it touches, and the engine stays usable.
    std::vector<Event> step();
    bool idle() const { return waiting_.empty() && running_.empty() && events_.empty(); }

    // Writes as much of the start of `tokens` as is cached, and gives that length. For 0 it writes nothing.
    Result<int64_t> save_state(std::span<const Token> tokens, const std::string& path);
    // Puts a saved state among the cached prefixes, and gives its length.
    Result<int64_t> restore_state(const std::string& path);

    // Drops the tokens from the cache, as far as no other prefix needs them.
    void forget(std::span<const Token> tokens);

    // From now on, idle prefixes that the cache evicts are kept within these budgets, and come back when needed.
    Status spill_to(SpillOptions options);
    // Writes the idle prefixes to the budget's folder, for a later run.
    void save_idle_prefixes() { store_.save_all(*context_); }
    const SpillCounts& spill_counts() const { return store_.counts(); }

    std::vector<RequestProgress> progress() const;
    // How often a request gave up its place in a full cache, to go on later.
    int64_t preemptions() const { return preemptions_; }

private:
    class Job;

    std::span<const Token> pending(const Job& job) const;
    bool awaits_prefix(const Job& job) const;
    bool place(Job& job, std::vector<Chunk>& all_pending);
    void restore_devices();
    void admit();
    void speculate();
    int64_t plan_chunk(Job& job, int64_t budget);
    void plan_batch();
    void fit_batch();
    Status drop_wrong_guesses(const Job& job);
    void preempt_youngest();
    void release(Job& job);

    std::unique_ptr<Context> context_;
    Tokenizer tokenizer_;
    Speculator speculator_;
    PrefixStore store_;
    // Both are oldest first.
    std::vector<std::unique_ptr<Job>> running_;
    std::deque<std::unique_ptr<Job>> waiting_;
    std::vector<Chunk> batch_;
    std::vector<Job*> batch_jobs_, prompt_jobs_;
    std::vector<Event> events_;
    RequestId next_id_ = 1;
    int64_t preemptions_ = 0;
};

}  // namespace skiff
