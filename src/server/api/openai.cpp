// OpenAI's chat completions, completions and models.
#include <map>

#include "base/utf8.h"
#include "server/api/routes.h"

namespace skiff::server {
namespace {

constexpr int64_t max_answers_per_prompt = 128;

const char* finish_reason_of(const Answer& answer) {
    return answer.cut_off() ? "length" : answer.has_calls() ? "tool_calls" : "stop";
}

Json token_json(const Tokenizer& tokenizer, Token token, float log_probability) {
    const std::string_view bytes = tokenizer.bytes(token, ControlTokens::shown);
    return {{"id", token},
            {"token", bytes},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())},
            {"logprob", log_probability}};
}

// What chats and completions share: the envelope around their choices.
class ChoicesWriter : public Writer {
public:
    ChoicesWriter(const Call& call, const Generation& generation, std::string_view id_prefix, const char* object)
        : tokenizer(call.model.tokenizer),
          answers_per_prompt(generation.answers_per_prompt),
          with_log_probabilities(generation.settings.top_log_probabilities),
          envelope_(
              {{"id", random_id(id_prefix)}, {"object", object}, {"created", unix_time()}, {"model", call.model.name}}),
          with_usage_(call.body["stream_options"]["include_usage"].boolean()),
          live_timings_(call.body["timings_per_token"].boolean()) {}

    Json whole(std::span<const Answer> answers) final {
        Json choices = Json::array();
        for (size_t i = 0; i < answers.size(); i++)
            choices.push_back(choice_json(i, whole_choice(i, answers[i]), finish_reason_of(answers[i])));
        return with_totals(std::move(choices), answers);
    }

    std::string finish(size_t choice, const Answer& answer) final {
        return chunk(choice, answer, last_choice(), finish_reason_of(answer));
    }

    std::string close(std::span<const Answer> answers) final {
        return (with_usage_ ? data_event(with_totals(Json::array(), answers)) : "") + "data: [DONE]\n\n";
    }

protected:
    virtual Json whole_choice(size_t choice, const Answer& answer) = 0;
    virtual Json last_choice() const = 0;

    std::string chunk(size_t choice, const Answer& answer, Json fields, const char* finish_reason = nullptr) const {
        Json json = envelope_;
        json["choices"].push_back(choice_json(choice, std::move(fields), finish_reason));
        if (with_usage_) json["usage"] = nullptr;
        if (finish_reason || live_timings_) json["timings"] = timings_of(answer.completion);
        return data_event(json);
    }

    const Tokenizer& tokenizer;
    size_t answers_per_prompt;
    bool with_log_probabilities;

private:
    static Json choice_json(size_t index, Json fields, const char* finish_reason) {
        fields["index"] = index;
        fields.emplace("logprobs", nullptr);
        fields["finish_reason"] = finish_reason ? Json(finish_reason) : Json();
        return fields;
    }

    Json with_totals(Json choices, std::span<const Answer> answers) const {
        int64_t prompt = 0, cached = 0, generated = 0;
        for (size_t i = 0; i < answers.size(); i++) {
            generated += answers[i].completion.generated_tokens;
            if (i % answers_per_prompt != 0) continue;
            prompt += answers[i].completion.prompt_tokens;
            cached += answers[i].completion.cached_tokens;
        }
        Json json = envelope_;
        json["choices"] = std::move(choices);
        json["usage"] = {{"prompt_tokens", prompt},
                         {"completion_tokens", generated},
                         {"total_tokens", prompt + generated},
                         {"prompt_tokens_details", {{"cached_tokens", cached}}}};
        json["timings"] = timings_of(answers[0].completion);
        return json;
    }

    Json envelope_;
    bool with_usage_, live_timings_;
};

class ChatWriter : public ChoicesWriter {
public:
    ChatWriter(const Call& call, const Generation& generation)
        : ChoicesWriter(call, generation, "chatcmpl-",
                        generation.stream ? "chat.completion.chunk" : "chat.completion") {}

    std::string open(std::span<const Answer> answers) override {
        std::string part;
        for (size_t i = 0; i < answers.size(); i++)
            part += chunk(i, answers[i], {{"delta", {{"role", "assistant"}, {"content", ""}}}});
        return part;
    }

    std::string update(const Update& update) override {
        std::string part;
        const auto add = [&](Json delta) {
            Json fields = {{"delta", std::move(delta)}};
            if (part.empty()) add_log_probabilities(fields, update.tokens);
            part += chunk(update.choice, update.answer, std::move(fields));
        };
        for (const Addition& addition : update.additions) add(delta_of(update.answer.blocks[addition.block], addition));
        if (part.empty() && with_log_probabilities && !update.tokens.empty()) add(Json::object());
        return part;
    }

private:
    static Json call_json(const Block& block, const std::string& arguments) {
        return {{"id", block.id}, {"type", "function"}, {"function", {{"name", block.name}, {"arguments", arguments}}}};
    }

    static Json delta_of(const Block& block, const Addition& addition) {
        if (block.kind == Block::Kind::reasoning) return {{"reasoning_content", addition.text}};
        if (block.kind == Block::Kind::content) return {{"content", addition.text}};
        Json call = addition.opens ? call_json(block, "") : Json{{"function", {{"arguments", addition.text}}}};
        call["index"] = block.call;
        return {{"tool_calls", Json::array({call})}};
    }

    void add_log_probabilities(Json& fields, std::span<const SampledToken> tokens) const {
        if (with_log_probabilities) fields["logprobs"]["content"] = log_probabilities_json(tokenizer, tokens);
    }

    Json whole_choice(size_t /*choice*/, const Answer& answer) override {
        const std::string content = answer.text(Block::Kind::content), reasoning = answer.text(Block::Kind::reasoning);
        Json message = {{"role", "assistant"}};
        message["content"] = content.empty() && answer.has_calls() ? Json() : Json(content);
        if (!reasoning.empty()) message["reasoning_content"] = reasoning;
        for (const Block& block : answer.blocks)
            if (block.kind == Block::Kind::call) message["tool_calls"].push_back(call_json(block, block.text));
        Json fields = {{"message", std::move(message)}};
        add_log_probabilities(fields, answer.tokens);
        return fields;
    }

    Json last_choice() const override { return {{"delta", Json::object()}}; }
};

class CompletionWriter : public ChoicesWriter {
public:
    CompletionWriter(const Call& call, const Generation& generation, bool echo)
        : ChoicesWriter(call, generation, "cmpl-", "text_completion") {
        for (const std::vector<Token>& prompt : generation.prompts)
            echoes_.push_back(echo ? tokenizer.decode(prompt) : "");
    }

    std::string open(std::span<const Answer> answers) override {
        std::string part;
        for (size_t i = 0; i < answers.size(); i++)
            if (!echo_of(i).empty()) part += chunk(i, answers[i], {{"text", echo_of(i)}});
        return part;
    }

    std::string update(const Update& update) override {
        if (update.additions.empty() && (!with_log_probabilities || update.tokens.empty())) return {};
        const std::string text = update.additions.empty() ? "" : update.additions[0].text;
        return chunk(update.choice, update.answer, fields_of(update.choice, text, update.tokens));
    }

private:
    const std::string& echo_of(size_t choice) const { return echoes_[choice / answers_per_prompt]; }

    Json fields_of(size_t choice, const std::string& text, std::span<const SampledToken> tokens) {
        Json fields = {{"text", text}};
        if (!with_log_probabilities) return fields;
        Json& lists = fields["logprobs"];
        for (const char* name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
            lists[name] = Json::array();
        for (const SampledToken& sampled : tokens) {
            const std::string piece = piece_of(sampled.token);
            Json top = Json::object();
            for (const auto& [token, value] : sampled.log_probabilities->top) top.emplace(piece_of(token), value);
            top.emplace(piece, sampled.log_probabilities->chosen);
            lists["tokens"].push_back(piece);
            lists["token_logprobs"].push_back(sampled.log_probabilities->chosen);
            lists["top_logprobs"].push_back(std::move(top));
            lists["text_offset"].push_back(offsets_[choice]);
            for (const char byte : tokenizer.bytes(sampled.token)) offsets_[choice] += (byte & 0xC0) != 0x80;
        }
        return fields;
    }

    // OpenAI's spelling of parts of characters keeps them apart as keys.
    std::string piece_of(Token token) const {
        const std::string_view bytes = tokenizer.bytes(token, ControlTokens::shown);
        if (valid_utf8_prefix(bytes) == bytes.size()) return std::string(bytes);
        std::string piece = "bytes:";
        for (const char byte : bytes) piece += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
        return piece;
    }

    Json whole_choice(size_t choice, const Answer& answer) override {
        return fields_of(choice, echo_of(choice) + answer.text(Block::Kind::content), answer.tokens);
    }

    Json last_choice() const override { return {{"text", ""}}; }

    std::vector<std::string> echoes_;    // by prompt
    std::map<size_t, int64_t> offsets_;  // in characters, by choice
};

Json model_json(const ServedModel& model) {
    const Json meta = {{"n_vocab", model.info.vocabulary_size},
                       {"n_ctx", model.options.context_tokens},
                       {"n_ctx_train", model.info.trained_context_tokens},
                       {"n_params", model.info.parameters},
                       {"size", model.info.stored_bytes}};
    // The last three are Anthropic's, whose list has the same path.
    return {{"id", model.name},
            {"object", "model"},
            {"created", model.loaded_at},
            {"owned_by", "skiff"},
            {"meta", meta},
            {"type", "model"},
            {"display_name", model.name},
            {"created_at", iso_time(model.loaded_at)}};
}

}  // namespace

Json log_probabilities_json(const Tokenizer& tokenizer, std::span<const SampledToken> tokens) {
    Json list = Json::array();
    for (const SampledToken& sampled : tokens) {
        Json entry = token_json(tokenizer, sampled.token, sampled.log_probabilities->chosen);
        Json& top = entry["top_logprobs"] = Json::array();
        for (const auto& [token, value] : sampled.log_probabilities->top)
            top.push_back(token_json(tokenizer, token, value));
        list.push_back(std::move(entry));
    }
    return list;
}

Chat read_openai_chat(const Call& call) {
    const Field& body = call.body;
    Chat chat(call);
    for (const Field& message : body["messages"].required().items()) {
        if (!message.required().object()) continue;
        message["role"].required().text();
        chat.messages.push_back(message.json());
        if (message["content"]) chat.messages.back()["content"] = read_content(message["content"]);
    }
    for (const Field& tool : body["tools"].items()) {
        tool["type"].choice({"function"});
        tool["function"]["name"].required().text();
        chat.tools.push_back(tool.json());
    }
    chat.read_tool_choice(body["tool_choice"]);
    chat.parallel_calls = body["parallel_tool_calls"].boolean(true);
    chat.add_generation_prompt = body["add_generation_prompt"].boolean(true);
    chat.set_effort(body["reasoning_effort"]);
    chat.shape = read_shape(body);
    return chat;
}

Status openai_chat(Call& call) {
    const Field& body = call.body;
    Generation generation = read_settings(call, body);
    generation.answers_per_prompt = body["n"].integer(1, 1, max_answers_per_prompt);
    const int64_t top = body["top_logprobs"].integer(0, 0, max_top_log_probabilities);
    if (body["logprobs"].boolean())
        generation.settings.top_log_probabilities = top;
    else if (top > 0)
        body["top_logprobs"].reject("needs 'logprobs' to be true");
    SKIFF_TRY(set_chat(call, read_openai_chat(call), generation));
    auto writer = std::make_unique<ChatWriter>(call, generation);
    return generate(call, generation, std::move(writer));
}

Status openai_completion(Call& call) {
    const Field& body = call.body;
    Generation generation = read_settings(call, body);
    generation.answers_per_prompt = body["n"].integer(1, 1, max_answers_per_prompt);
    const bool echo = body["echo"].boolean();
    if (const Field top = body["logprobs"]; top && top.json() != false) {
        generation.settings.top_log_probabilities = top.integer(0, 0, max_top_log_probabilities);
        if (echo) body["echo"].reject("cannot go with 'logprobs': those of a prompt are not computed");
    }
    if (const std::string suffix = body["suffix"].text(); !suffix.empty())
        SKIFF_TRY(set_gap(call, {body["prompt"].required().text(), suffix}, generation));
    else
        generation.prompts = read_prompts(call, body["prompt"]);
    SKIFF_TRY(constrain(call, read_shape(body), generation));
    auto writer = std::make_unique<CompletionWriter>(call, generation, echo);
    return generate(call, generation, std::move(writer));
}

Status openai_models(Call& call) {
    return call.reply({{"object", "list"}, {"data", Json::array({model_json(call.model)})}, {"has_more", false}});
}

Status openai_model(Call& call) { return call.reply(model_json(call.model)); }

}  // namespace skiff::server
