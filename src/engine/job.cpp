#include "engine/job.h"

#include <algorithm>

namespace skiff {

Engine::Job::Job(RequestId id, Request request, Sampler sampler, const Tokenizer& tokenizer, int64_t context_tokens)
    : id_(id),
      tokens_(std::move(request.prompt)),
      max_tokens_(request.max_tokens),
      context_tokens_(context_tokens),
      control_tokens_(request.control_tokens),
      markers_(std::move(request.markers)),
      top_log_probabilities_(request.top_log_probabilities),
      sampler_(std::move(sampler)),
      tokenizer_(tokenizer),
      channels_(tokenizer),
      text_(request.stop_strings),
      completion_{.prompt_tokens = std::ssize(tokens_)} {
    for (const Token token : tokens_) sampler_.accept(token);
    if (request.grammar) constraint_.emplace(std::move(request.grammar));
}

void Engine::Job::start(int64_t cached_tokens) {
    if (start_) return;
    start_ = Clock::now();
    completion_.cached_tokens = cached_tokens;
}

void Engine::Job::reserve_token() {
    if (tokens_.size() == tokens_.capacity()) tokens_.reserve(2 * tokens_.size());
}

int64_t Engine::Job::tokens_left() const {
    const int64_t room = context_tokens_ - std::ssize(tokens_);
    return max_tokens_ < 0 ? room : std::min(room, max_tokens_ - completion_.generated_tokens);
}

std::optional<FinishReason> Engine::Job::limit_reached() const {
    if (completion_.generated_tokens == max_tokens_) return FinishReason::max_tokens;
    if (std::ssize(tokens_) >= context_tokens_) return FinishReason::context_full;
    return std::nullopt;
}

// The whole row is read only if the device's shortlist, less what the grammar rules out, does not settle the choice.
Result<Engine::Job::Choice> Engine::Job::sample(const Prediction& prediction) {
    std::optional<TokenMask> mask;
    if (constraint_) {
        SKIFF_ASSIGN(mask, constraint_->allowed());
    }
    if (!top_log_probabilities_) {
        if (const std::optional<Token> token = sampler_.sample_shortlist(prediction.shortlist(), mask))
            return Choice{*token};
    }
    SKIFF_ASSIGN(const std::span<const float> logits, prediction.logits());
    SKIFF_TRY(check_finite(logits));
    SKIFF_ASSIGN(const Token token, sampler_.sample(logits, mask));
    if (!top_log_probabilities_) return Choice{token};
    return Choice{token, log_probabilities_of(logits, token, *top_log_probabilities_)};
}

std::string_view Engine::Job::shown_bytes(Token token) {
    if (control_tokens_ == ControlTokens::shown) return tokenizer_.bytes(token, control_tokens_);
    if (!markers_) return channels_.next(token).bytes;
    const bool is_marker = std::ranges::find(*markers_, token) != markers_->end();
    return tokenizer_.bytes(token, is_marker ? ControlTokens::shown : ControlTokens::hidden);
}

Event Engine::Job::advance(const Prediction& prediction) {
    const double seconds = std::chrono::duration<double>(Clock::now() - *start_).count();
    if (!generating()) completion_.prompt_seconds = seconds;
    completion_.generation_seconds = seconds - completion_.prompt_seconds;

    // Even a token that is not wanted shows damaged logits, which must not stay in the cache.
    Result<Choice> choice = sample(prediction);
    if (!choice) return fail(choice.error());
    if (const auto limit = limit_reached()) return finish(*limit);
    const Token token = choice->token;
    if (const Status status = constraint_ ? constraint_->accept(token) : Status(); !status) return fail(status.error());
    sampler_.accept(token);
    verifier.check(token);
    tokens_.push_back(token);
    completion_.generated_tokens++;

    const bool ends = tokenizer_.is_end_of_generation(token);
    const std::string text = ends ? std::string() : text_.push(shown_bytes(token));
    std::optional<FinishReason> reason = limit_reached();
    if (ends) reason = FinishReason::end_of_generation;
    if (text_.stopped()) reason = FinishReason::stop_string;

    Event event = reason ? finish(*reason) : Event{id_};
    event.token = token;
    event.log_probabilities = std::move(choice->log_probabilities);
    event.text.insert(0, text);
    return event;
}

Event Engine::Job::finish(FinishReason reason) {
    finished_ = true;
    std::string rest = text_.finish();
    completion_.reason = reason;
    completion_.drafted_tokens = verifier.drafted();
    completion_.accepted_tokens = verifier.accepted();
    completion_.stop_string = text_.stop_string().value_or("");
    return {.request = id_, .text = std::move(rest), .completion = completion_};
}

Event Engine::Job::fail(Error error) {
    completion_.status = std::move(error);
    return finish(FinishReason::error);
}

}  // namespace skiff
