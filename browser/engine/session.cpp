#include "browser/engine/session.h"

#include <algorithm>

#include "base/strings.h"
#include "engine/sizing.h"
#include "engine/trace.h"
#include "engine/vocabulary.h"

namespace skiff::browser {
namespace {

// A tab has little memory, and on the CPU a cache takes its addresses at once.
constexpr int64_t usual_context_tokens = 4096;
// An answer can be cancelled only between steps.
constexpr int64_t usual_batch_tokens = 64;

Format read_cache_type(const Field& field) {
    const std::string name = field.text("f16");
    const FormatInfo* found = find_format(name);
    if (found && is_cache_format(found->format)) return found->format;
    field.reject(fmt::format("is '{}': use {}", printable(name), cache_format_names));
    return Format::f16;
}

Request read_generation_options(const Field& options) {
    Request request = {.max_tokens = options["maxTokens"].integer(-1, 0)};
    SamplingParams& sampling = request.sampling;
    sampling.temperature = options["temperature"].number(sampling.temperature);
    sampling.top_k = static_cast<int32_t>(options["topK"].integer(sampling.top_k, 0, INT32_MAX));
    sampling.top_p = options["topP"].number(sampling.top_p);
    sampling.min_p = options["minP"].number(sampling.min_p);
    sampling.repeat_penalty = options["repeatPenalty"].number(sampling.repeat_penalty);
    if (const Field seed = options["seed"]) sampling.seed = seed.integer(0, 0);
    for (const Field& stop : options["stop"].items()) request.stop_strings.push_back(stop.text());
    return request;
}

Result<ChatFormat> load_chat_format(const ModelFile& file, const Result<Tokenizer>& tokenizer) {
    SKIFF_TRY(tokenizer);
    SKIFF_ASSIGN(const std::optional<std::string> source, load_chat_template(file));
    if (!source) return fail("the model has no chat template, so it can only continue a text");
    return ChatFormat::create(*source, GrammarCompiler(*tokenizer));
}

Json describe_end(const Completion& completion) {
    const char* reason = completion.reason == FinishReason::stop_string    ? "stop"
                         : completion.reason == FinishReason::max_tokens   ? "maxTokens"
                         : completion.reason == FinishReason::context_full ? "contextFull"
                                                                           : "complete";
    return {{"reason", reason}, {"promptTokens", completion.prompt_tokens}, {"cachedTokens", completion.cached_tokens}};
}

}  // namespace

Session::Session(const ModelFile& file, Result<Tokenizer> tokenizer, std::unique_ptr<Context> context)
    : tokenizer_(std::move(tokenizer)), chat_(load_chat_format(file, tokenizer_)), context_(*context) {
    if (tokenizer_)
        engine_.emplace(std::move(context), *tokenizer_);
    else
        bare_context_ = std::move(context);
}

Result<std::unique_ptr<Session>> Session::load(const ModelFile& file, const Field& options, const Status& fields) {
    const Format cache_type = read_cache_type(options["cacheType"]);
    ContextOptions chosen = {.device = options["device"].required().text(),
                             .context_tokens = options["contextTokens"].integer(0, 1),
                             .micro_batch_tokens = options["batchTokens"].integer(usual_batch_tokens, 1, 2048),
                             .key_format = cache_type,
                             .value_format = cache_type};
    SKIFF_TRY(fields);
    SKIFF_TRY(check_options(chosen));
    Result<Tokenizer> tokenizer = load_tokenizer(file);
    SKIFF_ASSIGN(TracedModel traced, trace_file(file, {cache_type, cache_type}));
    if (chosen.context_tokens == 0) chosen.context_tokens = std::min(traced.trained_context, usual_context_tokens);
    SKIFF_ASSIGN(auto context, Context::load(file, chosen, std::move(traced)));
    return std::unique_ptr<Session>(new Session(file, std::move(tokenizer), std::move(context)));
}

Json Session::describe() const {
    return {{"family", context_.model().family},
            {"device", context_.device().backend()},
            {"deviceName", context_.device().description()},
            {"contextTokens", context_.options().context_tokens},
            {"vocabularySize", context_.model().vocabulary_size}};
}

Result<std::vector<Token>> Session::tokenize(const std::string& text) const {
    SKIFF_TRY(tokenizer_);
    return tokenizer_->encode(text, {.parse_special = true});
}

Status Session::logits(const Field& tokens, const Status& fields, const LogitsSink& sink) {
    std::vector<Token> ids;
    for (const Field& token : tokens.required().items()) ids.push_back(token.token(context_.model().vocabulary_size));
    SKIFF_TRY(fields);
    const Chunk chunk = {context_.create_sequence(), ids, std::ssize(ids)};
    Status status = context_.evaluate({&chunk, 1}, [&sink](size_t index, std::span<float> row) -> Status {
        SKIFF_TRY(check_finite(row));
        return sink(index, row);
    });
    context_.free(chunk.sequence);
    return status;
}

Status Session::set_chat(const Json& messages, Request& request) {
    SKIFF_TRY(chat_);
    SKIFF_ASSIGN(PreparedChat prepared, chat_->prepare({.messages = &messages}));
    SKIFF_ASSIGN(request.prompt, tokenizer_->encode_segments(prepared.prompt, true));
    request.grammar = std::move(prepared.grammar);
    request.markers = std::move(prepared.markers);
    parser_.emplace(std::move(prepared.syntax));
    return {};
}

Status Session::start(const Field& request, const Status& fields) {
    Request wanted = read_generation_options(request);
    const Field messages = request["messages"];
    const std::string prompt = messages ? "" : request["prompt"].required().text();
    for (const Field& message : messages.items()) {
        message["role"].required().choice({"system", "user", "assistant"});
        message["content"].required().text();
    }
    SKIFF_TRY(fields);
    parser_.reset();
    if (messages) {
        SKIFF_TRY(set_chat(messages.json(), wanted));
    } else {
        SKIFF_ASSIGN(wanted.prompt, tokenize(prompt));
    }
    SKIFF_ASSIGN(request_, engine_->submit(std::move(wanted)));
    generated_tokens_ = 0;
    return {};
}

Result<Json> Session::step() {
    std::string text, reasoning;
    const auto add = [&](const std::vector<ReplyDelta>& deltas) {
        for (const ReplyDelta& delta : deltas)
            (delta.kind == ReplyDelta::Kind::reasoning ? reasoning : text) += delta.text;
    };
    std::optional<Completion> completion;
    for (Event& event : engine_->step()) {
        generated_tokens_ += event.token.has_value();
        completion = std::move(event.completion);
        if (parser_)
            add(parser_->push(event.text));
        else
            text += event.text;
    }
    if (completion) SKIFF_TRY(completion->status);
    if (completion && parser_) add(parser_->finish());
    Json piece = {{"text", text}, {"reasoning", reasoning}, {"generatedTokens", generated_tokens_}};
    if (completion) piece["end"] = describe_end(*completion);
    return piece;
}

void Session::cancel() {
    engine_->cancel(request_);
    while (!engine_->idle()) engine_->step();
}

}  // namespace skiff::browser
