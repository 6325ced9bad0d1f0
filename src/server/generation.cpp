#include "server/generation.h"

#include "base/log.h"

namespace skiff::server {
namespace {

// Tokens and alternatives that a request may come to at worst. Even a stream keeps them until it ends.
constexpr int64_t max_possible_entries = 1 << 28;
// Those with log probabilities in a response that is not streamed. Each takes some hundred bytes as JSON.
constexpr int64_t max_whole_entries = 1 << 22;

// Takes one request's events to its client, on the network thread.
class Relay : public Scheduler::Listener {
public:
    Relay(const Call& call, const Generation& generation, std::span<const Request> choices,
          std::unique_ptr<Writer> writer)
        : scheduler_(*call.service.scheduler),
          exchange_(call.exchange),
          api_(call.api),
          streams_(generation.stream),
          entries_per_token_(generation.settings.top_log_probabilities.value_or(-1) + 1),
          writer_(std::move(writer)),
          answers_(choices.size()),
          readers_(choices.size()),
          unfinished_(choices.size()) {
        for (size_t i = 0; i < choices.size(); i++) {
            answers_[i].completion.prompt_tokens = std::ssize(choices[i].prompt);
            if (generation.syntax) readers_[i].parser.emplace(generation.syntax);
        }
    }

    void started(Scheduler::Ticket ticket, const Status& status) override {
        ticket_ = ticket;
        if (!status) return exchange_->respond(error_response(api_, {400, status.error().message}));
        if (!streams_) return;
        const bool lines = api_ == Api::ollama;
        exchange_->begin({200, lines ? "application/x-ndjson" : "text/event-stream", writer_->open(answers_),
                          Headers{{"X-Accel-Buffering", "no"}}},
                         lines ? "" : ":\n\n");
    }

    void received(size_t choice, Event event, int slot) override {
        if (ended_) return;
        if (event.completion && event.completion->reason == FinishReason::cancelled) return;
        if (event.completion && !event.completion->status)
            return end_with({500, event.completion->status.error().message});

        Answer& answer = answers_[choice];
        Reader& reader = readers_[choice];
        answer.slot = slot;
        if (event.token) note_token(answer, reader, {*event.token, std::move(event.log_probabilities)});
        if (event.completion) answer.completion = *event.completion;
        const std::vector<Addition> additions = read(answer, reader, event);
        const bool reasons = !answer.blocks.empty() && answer.blocks.back().kind == Block::Kind::reasoning;
        answer.reasoning_tokens += event.token && reasons;
        if (streams_) {
            std::string part =
                writer_->update({choice, answer, additions, std::span(answer.tokens).subspan(reader.written_tokens)});
            if (!part.empty()) reader.written_tokens = answer.tokens.size();
            if (event.completion) part += writer_->finish(choice, answer);
            if (!part.empty()) exchange_->write(std::move(part));
        } else if (event.token) {
            // Counted as they come, since most answers end long before their limit.
            entries_ += entries_per_token_;
            if (entries_ > max_whole_entries)
                return end_with(
                    {400, fmt::format("the response has more than {} log probabilities: stream it, or ask for fewer",
                                      max_whole_entries)});
        }
        if (event.completion && --unfinished_ == 0) end();
    }

private:
    using Clock = std::chrono::steady_clock;

    struct Reader {
        std::optional<ReplyParser> parser;
        size_t written_tokens = 0;
        Clock::time_point first_token;
    };

    static void note_token(Answer& answer, Reader& reader, SampledToken token) {
        if (answer.tokens.empty()) reader.first_token = Clock::now();
        answer.tokens.push_back(std::move(token));
        answer.completion.generated_tokens++;
        answer.completion.generation_seconds = std::chrono::duration<double>(Clock::now() - reader.first_token).count();
    }

    static std::vector<Addition> read(Answer& answer, Reader& reader, Event& event) {
        std::vector<Addition> additions;
        const auto add = [&](std::vector<ReplyDelta> deltas) {
            for (ReplyDelta& delta : deltas) additions.push_back(append(answer.blocks, reader, std::move(delta)));
        };
        if (reader.parser) {
            add(reader.parser->push(event.text));
            if (event.completion) add(reader.parser->finish());
        } else if (!event.text.empty()) {
            add({{ReplyDelta::Kind::content, std::move(event.text)}});
        }
        return additions;
    }

    static Addition append(std::vector<Block>& blocks, const Reader& reader, ReplyDelta delta) {
        using Kind = ReplyDelta::Kind;
        if (delta.kind == Kind::call) {
            blocks.push_back(
                {Block::Kind::call, "", reader.parser->reply().calls[delta.call].id, delta.text, delta.call});
            return {blocks.size() - 1, true, ""};
        }
        const Block::Kind kind = delta.kind == Kind::reasoning ? Block::Kind::reasoning : Block::Kind::content;
        const bool opens = delta.kind != Kind::arguments && (blocks.empty() || blocks.back().kind != kind);
        if (opens) blocks.push_back({kind});
        blocks.back().text += delta.text;
        return {blocks.size() - 1, opens, std::move(delta.text)};
    }

    void end() {
        ended_ = true;
        const Completion& first = answers_[0].completion;
        log_message(LogLevel::info, "{}: prompt of {} tokens ({} cached) in {:.2f} s, {} generated in {:.2f} s",
                    exchange_->request().path, first.prompt_tokens, first.cached_tokens, first.prompt_seconds,
                    first.generated_tokens, first.generation_seconds);
        if (!streams_) return exchange_->respond(json_response(writer_->whole(answers_)));
        exchange_->write(writer_->close(answers_));
        exchange_->end();
    }

    void end_with(const ApiError& error) {
        ended_ = true;
        scheduler_.cancel(ticket_);
        log_message(LogLevel::warning, "{}: {}", exchange_->request().path, error.message);
        if (!streams_) return exchange_->respond(error_response(api_, error));
        exchange_->write(writer_->failure(error_body(api_, error)));
        exchange_->end();
    }

    Scheduler& scheduler_;
    Scheduler::Ticket ticket_ = 0;
    std::shared_ptr<Exchange> exchange_;
    Api api_;
    bool streams_;
    int64_t entries_per_token_, entries_ = 0;  // of log probabilities
    std::unique_ptr<Writer> writer_;
    std::vector<Answer> answers_;
    std::vector<Reader> readers_;
    size_t unfinished_;
    bool ended_ = false;
};

Status check_possible_size(std::span<const Request> choices, int64_t context_tokens) {
    int64_t entries = 0;
    for (const Request& choice : choices) {
        const int64_t room = context_tokens - std::ssize(choice.prompt);
        const int64_t tokens = choice.max_tokens < 0 ? room : std::min(room, choice.max_tokens);
        entries += tokens * (1 + choice.top_log_probabilities.value_or(0));
    }
    if (entries <= max_possible_entries) return {};
    return fail(
        "the answers could have {} tokens and alternatives, more than {}: ask for fewer answers or alternatives, or "
        "limit their tokens",
        entries, max_possible_entries);
}

}  // namespace

std::string Answer::text(Block::Kind kind) const {
    std::string all;
    for (const Block& block : blocks)
        if (block.kind == kind) all += block.text;
    return all;
}

std::string Writer::failure(const Json& error) { return data_event(error); }

std::string data_event(const Json& data) { return fmt::format("data: {}\n\n", compact_json(data)); }

std::string typed_event(const Json& data) {
    return fmt::format("event: {}\n{}", data.at("type").get<std::string>(), data_event(data));
}

Json timings_of(const Completion& completion) {
    Json timings = {{"cache_n", completion.cached_tokens}};
    const auto add = [&](const std::string& phase, int64_t tokens, int64_t timed, double seconds) {
        const double rate = timed > 0 && seconds > 0 ? static_cast<double>(timed) / seconds : 0;
        timings[phase + "_n"] = tokens;
        timings[phase + "_ms"] = 1e3 * seconds;
        timings[phase + "_per_token_ms"] = rate > 0 ? 1e3 / rate : 0;
        timings[phase + "_per_second"] = rate;
    };
    const int64_t computed = completion.prompt_tokens - completion.cached_tokens;
    add("prompt", computed, computed, completion.prompt_seconds);
    // The first token comes from the prompt's last step.
    add("predicted", completion.generated_tokens, completion.generated_tokens - 1, completion.generation_seconds);
    if (completion.drafted_tokens > 0) {
        timings["draft_n"] = completion.drafted_tokens;
        timings["draft_n_accepted"] = completion.accepted_tokens;
    }
    return timings;
}

Status generate(Call& call, const Generation& generation, std::unique_ptr<Writer> writer) {
    SKIFF_TRY(call.fields);
    Scheduler& scheduler = *call.service.scheduler;
    if (const int64_t count = std::ssize(generation.prompts) * generation.answers_per_prompt;
        count > scheduler.capacity())
        return fail("{} answers are asked for, but the slots and the queue hold {}", count, scheduler.capacity());

    std::vector<Request> choices;
    for (const std::vector<Token>& prompt : generation.prompts) {
        // Coding agents know this wording, and then shorten the conversation.
        if (const int64_t limit = call.model.options.context_tokens; std::ssize(prompt) >= limit)
            return call.refuse({400,
                                fmt::format("prompt is too long: {} tokens > {} maximum, for a context length of {}",
                                            prompt.size(), limit - 1, limit),
                                true});
        for (int64_t i = 0; i < generation.answers_per_prompt; i++) {
            Request& request = choices.emplace_back(generation.settings);
            request.prompt = prompt;
            if (request.sampling.seed) *request.sampling.seed += i;
        }
    }
    SKIFF_TRY(check_possible_size(choices, call.model.options.context_tokens));
    auto relay = std::make_shared<Relay>(call, generation, choices, std::move(writer));
    const std::optional<Scheduler::Ticket> ticket =
        scheduler.submit(std::move(choices), generation.slot, std::move(relay));
    if (!ticket) return call.refuse(queue_is_full());
    call.exchange->on_abandon([&scheduler, ticket] { scheduler.cancel(*ticket); });
    return {};
}

}  // namespace skiff::server
