#pragma once

#include <deque>

#include "capi/driver.h"
#include "text/reply/reply_parser.h"

// Turns a request's events into pieces and a reply, on the reader's thread.
struct skiff_stream : skiff::capi::ProcessBound {
    // Without a syntax, all text is content.
    skiff_stream(std::shared_ptr<skiff::capi::Driver> driver, skiff::Request request,
                 std::shared_ptr<const skiff::ReplySyntax> syntax);
    skiff_stream(const skiff_stream&) = delete;
    skiff_stream& operator=(const skiff_stream&) = delete;
    ~skiff_stream() { cancel(); }

    void cancel() { driver_->cancel(*channel_); }
    skiff::capi::Outcome next(skiff::capi::Deadline deadline, const skiff_piece*& piece);
    skiff::capi::Outcome finish(const skiff_reply*& reply);

private:
    void read(skiff::Event event);
    void queue(std::vector<skiff::ReplyDelta> deltas);
    void describe_reply();

    std::shared_ptr<skiff::capi::Driver> driver_;
    std::optional<skiff::ReplyParser> parser_;
    std::shared_ptr<skiff::capi::Driver::Channel> channel_;

    std::deque<skiff::ReplyDelta> unread_;
    skiff::Reply unparsed_;
    std::vector<skiff::Token> tokens_;
    std::optional<skiff::Completion> completion_;
    bool intact_ = true;  // false once an exception has lost an event

    // What the caller's pointers lead to.
    std::string piece_text_, message_;
    skiff_piece piece_ = {};
    std::vector<skiff_tool_call> calls_;
    std::vector<const skiff_tool_call*> call_pointers_;
    std::optional<skiff_reply> reply_;
};
