// One loaded model, and the answer that it is giving. Requests and results have the shapes of library/skiff.js.
#pragma once

#include <memory>
#include <optional>

#include "engine/engine.h"
#include "server/json.h"
#include "text/reply/chat_format.h"

namespace skiff::browser {

using server::Field;
using server::Json;

// Each call first checks `fields`, the status that its request's fields report to.
class Session {
public:
    static Result<std::unique_ptr<Session>> load(const ModelFile& file, const Field& options, const Status& fields);

    Json describe() const;
    Result<std::vector<Token>> tokenize(const std::string& text) const;
    // Gives a row for each token. No answer may be under way.
    Status logits(const Field& tokens, const Status& fields, const LogitsSink& sink);

    // Begins to answer "messages" or to continue "prompt". Call step() until its result has an "end", or it fails.
    Status start(const Field& request, const Status& fields);
    Result<Json> step();
    void cancel();

private:
    Session(const ModelFile& file, Result<Tokenizer> tokenizer, std::unique_ptr<Context> context);
    Status set_chat(const Json& messages, Request& request);

    // A model that lacks these still gives logits, so their errors wait for the calls that need them.
    Result<Tokenizer> tokenizer_;
    Result<ChatFormat> chat_;

    Context& context_;
    std::unique_ptr<Context> bare_context_;  // without a tokenizer; otherwise the engine owns it
    std::optional<Engine> engine_;

    RequestId request_ = 0;
    int64_t generated_tokens_ = 0;
    std::optional<ReplyParser> parser_;
};

}  // namespace skiff::browser
