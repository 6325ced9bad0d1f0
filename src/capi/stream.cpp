#include "capi/stream.h"

#include <nlohmann/json.hpp>

#include "text/json.h"

using namespace skiff;
using namespace skiff::capi;

namespace {

skiff_finish finish_code(FinishReason reason) {
    switch (reason) {
        case FinishReason::stop_string: return SKIFF_FINISH_STOP_STRING;
        case FinishReason::max_tokens: return SKIFF_FINISH_MAX_TOKENS;
        case FinishReason::context_full: return SKIFF_FINISH_CONTEXT_FULL;
        case FinishReason::cancelled: return SKIFF_FINISH_CANCELLED;
        default: return SKIFF_FINISH_COMPLETE;
    }
}

// A call that was cut off is left out, since no template takes it back.
std::string message_of(const Reply& reply) {
    nlohmann::ordered_json message = {{"role", "assistant"}, {"content", reply.content}};
    if (!reply.reasoning.empty()) message["reasoning_content"] = reply.reasoning;
    for (const ToolCall& call : reply.calls) {
        if (!nlohmann::ordered_json::accept(call.arguments)) continue;
        message["tool_calls"].push_back({{"id", call.id},
                                         {"type", "function"},
                                         {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
    }
    return compact_json(message);
}

}  // namespace

skiff_stream::skiff_stream(std::shared_ptr<Driver> driver, Request request, std::shared_ptr<const ReplySyntax> syntax)
    : driver_(std::move(driver)) {
    if (syntax) parser_.emplace(std::move(syntax));
    channel_ = driver_->start(std::move(request));
}

void skiff_stream::queue(std::vector<ReplyDelta> deltas) {
    for (ReplyDelta& delta : deltas)
        if (delta.kind == ReplyDelta::Kind::content || delta.kind == ReplyDelta::Kind::reasoning)
            unread_.push_back(std::move(delta));
}

void skiff_stream::read(Event event) {
    intact_ = false;
    if (event.token) tokens_.push_back(*event.token);
    if (parser_) {
        queue(parser_->push(event.text));
        if (event.completion) queue(parser_->finish());
    } else if (!event.text.empty()) {
        unparsed_.content += event.text;
        unread_.push_back({ReplyDelta::Kind::content, std::move(event.text)});
    }
    completion_ = std::move(event.completion);
    intact_ = true;
}

Outcome skiff_stream::next(Deadline deadline, const skiff_piece*& piece) {
    if (!intact_) return {fail("an earlier call broke off, and lost a part of the answer"), SKIFF_ERROR_INTERNAL};
    piece = nullptr;
    while (unread_.empty()) {
        if (completion_) return outcome_of(completion_->status, SKIFF_ERROR_COMPUTE);
        Event event;
        SKIFF_TRY(driver_->take(*channel_, deadline, event));
        read(std::move(event));
    }
    const bool reasons = unread_.front().kind == ReplyDelta::Kind::reasoning;
    piece_text_ = std::move(unread_.front().text);
    unread_.pop_front();
    piece_ = {reasons ? SKIFF_PIECE_REASONING : SKIFF_PIECE_CONTENT, piece_text_.c_str(), piece_text_.size()};
    piece = &piece_;
    return {};
}

void skiff_stream::describe_reply() {
    const Reply& whole = parser_ ? parser_->reply() : unparsed_;
    message_ = message_of(whole);
    calls_.resize(whole.calls.size());
    call_pointers_.resize(whole.calls.size());
    for (size_t i = 0; i < whole.calls.size(); i++) {
        calls_[i] = {whole.calls[i].id.c_str(), whole.calls[i].name.c_str(), whole.calls[i].arguments.c_str()};
        call_pointers_[i] = &calls_[i];
    }
    reply_ = {.finish = finish_code(completion_->reason),
              .content = whole.content.c_str(),
              .content_size = whole.content.size(),
              .reasoning = whole.reasoning.c_str(),
              .reasoning_size = whole.reasoning.size(),
              .calls = call_pointers_.data(),
              .call_count = call_pointers_.size(),
              .message = message_.c_str(),
              .tokens = tokens_.data(),
              .token_count = tokens_.size(),
              .prompt_tokens = completion_->prompt_tokens,
              .cached_tokens = completion_->cached_tokens};
}

Outcome skiff_stream::finish(const skiff_reply*& reply) {
    for (const skiff_piece* piece = &piece_; piece;) SKIFF_TRY(next({}, piece));
    if (!reply_) describe_reply();
    reply = &*reply_;
    return {};
}

void skiff_stream_cancel(skiff_stream* stream) {
    if (stream && !stream->inherited()) stream->cancel();
}

void skiff_stream_free(skiff_stream* stream) { free_unless_inherited(stream); }

skiff_status skiff_stream_next(skiff_stream* stream, int32_t timeout_ms, const skiff_piece** piece) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(piece, "piece"));
        SKIFF_TRY(require(stream, "stream"));
        SKIFF_TRY(stream->check_process());
        Deadline deadline;
        if (timeout_ms >= 0) deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(timeout_ms);
        return stream->next(deadline, *piece);
    });
}

skiff_status skiff_stream_finish(skiff_stream* stream, const skiff_reply** reply) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(reply, "reply"));
        SKIFF_TRY(require(stream, "stream"));
        SKIFF_TRY(stream->check_process());
        return stream->finish(*reply);
    });
}
