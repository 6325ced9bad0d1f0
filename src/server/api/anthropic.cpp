// Anthropic's Messages API.
#include "server/api/routes.h"

namespace skiff::server {
namespace {

void join_text(Json& message, const char* key, const std::string& text) {
    if (!message.contains(key)) message[key] = "";
    auto& whole = message[key].get_ref<std::string&>();
    if (!whole.empty()) whole += '\n';
    whole += text;
}

void read_assistant_blocks(const Field& content, Chat& chat) {
    for (const Field& block : content.items()) {
        const std::string type = block["type"].choice({"text", "thinking", "redacted_thinking", "tool_use"});
        if (type == "text") join_text(chat.assistant_message(), "content", block["text"].required().text());
        if (type == "thinking") join_text(chat.assistant_message(), "reasoning_content", block["thinking"].text());
        if (type == "tool_use")
            chat.add_call(block["id"].required().text(), block["name"].required().text(), block["input"].json());
    }
}

// The results of tools become messages of their own, before the user's text.
void read_user_blocks(const Field& content, Chat& chat) {
    Json message = {{"role", "user"}};
    for (const Field& block : content.items()) {
        if (block["type"].choice({"text", "tool_result"}) == "text")
            join_text(message, "content", block["text"].required().text());
        else
            chat.add_result(block["tool_use_id"].required().text(), read_content(block["content"]));
    }
    if (message.contains("content")) chat.messages.push_back(std::move(message));
}

void read_system(const Field& system, Chat& chat) {
    Json message = {{"role", "system"}};
    for (const Field& block : system.one_or_more()) {
        const std::string text = block.is_text() ? block.text() : block["text"].required().text();
        // Claude Code opens with this line. It changes with each request, so no prefix would ever be reused.
        if (!text.empty() && !text.starts_with("x-anthropic-billing-header:")) join_text(message, "content", text);
    }
    if (message.contains("content")) chat.messages.push_back(std::move(message));
}

Chat read_anthropic_chat(const Call& call) {
    const Field& body = call.body;
    Chat chat(call);
    read_system(body["system"], chat);
    for (const Field& message : body["messages"].required().items()) {
        const std::string role = message["role"].required().choice({"user", "assistant", "system"});
        const Field content = message["content"].required();
        if (!content.is_list() || role == "system")
            chat.add_message(role, read_content(content));
        else
            (role == "user" ? read_user_blocks : read_assistant_blocks)(content, chat);
    }
    // Tools of other types are Anthropic's own, which a local model does not know.
    for (const Field& tool : body["tools"].items()) {
        if (tool["type"].text("custom") == "custom")
            chat.add_tool(tool["name"], tool["description"], tool["input_schema"]);
    }
    const Field choice = body["tool_choice"];
    const std::string type = choice["type"].choice({"auto", "none", "any", "tool"});
    if (type != "auto") chat.tool_choice = type == "none" ? ToolChoice::none : ToolChoice::required;
    if (type == "tool") chat.named_tool = choice["name"].required().text();
    chat.parallel_calls = !choice["disable_parallel_tool_use"].boolean();
    if (const Field thinking = body["thinking"]["type"])
        chat.variables["enable_thinking"] = thinking.text() != "disabled";
    chat.shape = read_format(body["output_format"] ? body["output_format"] : body["output_config"]["format"]);
    return chat;
}

class MessageWriter : public Writer {
public:
    explicit MessageWriter(const Call& call)
        : message_({{"id", random_id("msg_")},
                    {"type", "message"},
                    {"role", "assistant"},
                    {"model", call.model.name},
                    {"content", Json::array()},
                    {"stop_reason", nullptr},
                    {"stop_sequence", nullptr}}) {}

    Json whole(std::span<const Answer> answers) override {
        Json message = message_;
        for (const Block& block : answers[0].blocks) message["content"].push_back(block_json(block, block.text));
        message.update(ending(answers[0]));
        message["usage"] = usage(answers[0]);
        return message;
    }

    std::string open(std::span<const Answer> answers) override {
        message_["usage"] = usage(answers[0]);
        return typed_event({{"type", "message_start"}, {"message", message_}});
    }

    std::string update(const Update& update) override {
        std::string part;
        for (const auto& [index, opens, text] : update.additions) {
            const Block& block = update.answer.blocks[index];
            if (opens && index > 0) part += close_block(index - 1);
            if (opens)
                part += typed_event(
                    {{"type", "content_block_start"}, {"index", index}, {"content_block", block_json(block, "")}});
            if (!text.empty())
                part += typed_event({{"type", "content_block_delta"}, {"index", index}, {"delta", delta(block, text)}});
        }
        return part;
    }

    std::string close(std::span<const Answer> answers) override {
        const Answer& answer = answers[0];
        return (answer.blocks.empty() ? "" : close_block(answer.blocks.size() - 1)) +
               typed_event({{"type", "message_delta"}, {"delta", ending(answer)}, {"usage", usage(answer)}}) +
               typed_event({{"type", "message_stop"}});
    }

    std::string failure(const Json& error) override { return typed_event(error); }

private:
    static Json block_json(const Block& block, const std::string& text) {
        if (block.kind == Block::Kind::content) return {{"type", "text"}, {"text", text}};
        if (block.kind == Block::Kind::reasoning) return {{"type", "thinking"}, {"thinking", text}, {"signature", ""}};
        const Result<Json> input = parse_object(text, "the input");  // fails if the answer was cut off within it
        return {
            {"type", "tool_use"}, {"id", block.id}, {"name", block.name}, {"input", input ? *input : Json::object()}};
    }

    static Json delta(const Block& block, const std::string& text) {
        if (block.kind == Block::Kind::content) return {{"type", "text_delta"}, {"text", text}};
        if (block.kind == Block::Kind::reasoning) return {{"type", "thinking_delta"}, {"thinking", text}};
        return {{"type", "input_json_delta"}, {"partial_json", text}};
    }

    static std::string close_block(size_t index) {
        return typed_event({{"type", "content_block_stop"}, {"index", index}});
    }

    static Json ending(const Answer& answer) {
        if (answer.completion.reason == FinishReason::stop_string)
            return {{"stop_reason", "stop_sequence"}, {"stop_sequence", answer.completion.stop_string}};
        return {{"stop_reason", answer.cut_off()     ? "max_tokens"
                                : answer.has_calls() ? "tool_use"
                                                     : "end_turn"},
                {"stop_sequence", nullptr}};
    }

    static Json usage(const Answer& answer) {
        const Completion& counts = answer.completion;
        return {{"input_tokens", counts.prompt_tokens - counts.cached_tokens},
                {"cache_read_input_tokens", counts.cached_tokens},
                {"cache_creation_input_tokens", 0},
                {"output_tokens", counts.generated_tokens}};
    }

    Json message_;
};

}  // namespace

Status anthropic_message(Call& call) {
    Generation generation = read_settings(call, call.body);
    SKIFF_TRY(set_chat(call, read_anthropic_chat(call), generation));
    return generate(call, generation, std::make_unique<MessageWriter>(call));
}

Status anthropic_count_tokens(Call& call) {
    Generation generation;
    SKIFF_TRY(set_chat(call, read_anthropic_chat(call), generation));
    return call.reply({{"input_tokens", generation.prompts[0].size()}});
}

}  // namespace skiff::server
