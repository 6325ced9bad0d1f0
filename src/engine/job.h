#pragma once

#include <chrono>

#include "engine/engine.h"
#include "text/channels.h"
#include "text/text_stream.h"

namespace skiff {

// One request from submission to its end. All of it but `sequence` outlives a preemption, so the request goes on as
// if there had been none.
class Engine::Job {
public:
    Job(RequestId id, Request request, Sampler sampler, const Tokenizer& tokenizer, int64_t context_tokens);

    RequestId id() const { return id_; }
    // The prompt and what has been generated.
    std::span<const Token> tokens() const { return tokens_; }
    int64_t prompt_tokens() const { return completion_.prompt_tokens; }
    bool generating() const { return completion_.generated_tokens > 0; }
    // The most that it may still generate.
    int64_t tokens_left() const;
    bool finished() const { return finished_; }
    bool failed() const { return !completion_.status; }

    // Notes the first time that the job is part of a step.
    void start(int64_t cached_tokens);
    // After this, the next advance() does not move tokens(), which a running batch points into.
    void reserve_token();
    // Takes the prediction that follows tokens().
    Event advance(const Prediction& prediction);
    Event finish(FinishReason reason);
    Event fail(Error error);

    std::optional<SequenceId> sequence;
    bool reuse_prefix = true;
    Verifier verifier;

private:
    using Clock = std::chrono::steady_clock;

    std::optional<FinishReason> limit_reached() const;
    struct Choice {
        Token token = 0;
        std::optional<LogProbabilities> log_probabilities;
    };
    Result<Choice> sample(const Prediction& prediction);
    std::string_view shown_bytes(Token token);

    RequestId id_;
    std::vector<Token> tokens_;
    int64_t max_tokens_;
    int64_t context_tokens_;
    ControlTokens control_tokens_;
    std::optional<std::vector<Token>> markers_;
    std::optional<int32_t> top_log_probabilities_;
    Sampler sampler_;
    std::optional<Constraint> constraint_;
    const Tokenizer& tokenizer_;
    ChannelDecoder channels_;
    TextStream text_;
    Completion completion_;
    bool finished_ = false;
    std::optional<Clock::time_point> start_;
};

}  // namespace skiff
