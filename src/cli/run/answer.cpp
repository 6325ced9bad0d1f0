#include "cli/run/answer.h"

#include "base/log.h"
#include "cli/console.h"

namespace skiff::cli {
namespace {

std::string rate(int64_t tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? fmt::format(", {:.1f} tokens/s", static_cast<double>(tokens) / seconds) : "";
}

}  // namespace

Result<Answer> stream_answer(Engine& engine, RequestId request) {
    const DeferSignals deferred;
    Answer answer;
    while (!engine.idle()) {
        if (pending_signal() != 0) engine.cancel(request);
        for (Event& event : engine.step()) {
            SKIFF_TRY(print(event.text));
            answer.text += event.text;
            if (event.token) answer.tokens.push_back(*event.token);
            if (event.completion) answer.completion = *std::move(event.completion);
        }
    }
    if (answer.completion.status || !answer.text.empty()) SKIFF_TRY(print("\n"));
    SKIFF_TRY(answer.completion.status);
    if (answer.completion.reason == FinishReason::context_full) {
        log_message(LogLevel::warning, "the answer was cut off: the context of {} tokens is full (-c sets it)",
                    engine.context().options().context_tokens);
    }
    return answer;
}

std::string describe_speed(const Completion& completion) {
    const std::string cached =
        completion.cached_tokens > 0 ? fmt::format(" ({} cached)", completion.cached_tokens) : "";
    const std::string drafts =
        completion.drafted_tokens > 0
            ? fmt::format(" | drafts: {} of {} accepted", completion.accepted_tokens, completion.drafted_tokens)
            : "";
    // The first token comes from the prompt's last step, so it counts towards the prompt's time.
    return fmt::format("[prompt: {} tokens{}{} | generation: {} tokens{}{}]", completion.prompt_tokens, cached,
                       rate(completion.prompt_tokens - completion.cached_tokens, completion.prompt_seconds),
                       completion.generated_tokens,
                       rate(completion.generated_tokens - 1, completion.generation_seconds), drafts);
}

}  // namespace skiff::cli
