// OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation.
#include "server/api/routes.h"

namespace skiff::server {
namespace {

void read_response_item(const Field& item, Chat& chat) {
    const std::string type = item["type"].choice({"message", "function_call", "function_call_output", "reasoning"});
    if (type == "function_call") {
        chat.add_call(item["call_id"].required().text(), item["name"].required().text(), item["arguments"].json());
    } else if (type == "function_call_output") {
        chat.add_result(item["call_id"].required().text(), read_content(item["output"]));
    } else if (type == "reasoning") {
        const std::string reasoning = read_content(item.either({"content", "summary"}));
        if (!reasoning.empty()) chat.assistant_message()["reasoning_content"] = reasoning;
    } else if (const std::string role = item["role"].required().choice({"user", "assistant", "system", "developer"});
               role == "assistant") {
        chat.assistant_message()["content"].get_ref<std::string&>() += read_content(item["content"]);
    } else {
        chat.add_message(role, read_content(item["content"].required()));
    }
}

Chat read_response_chat(const Call& call) {
    const Field& body = call.body;
    for (const char* name : {"previous_response_id", "conversation"})
        if (body[name]) body[name].reject("is not supported: nothing is stored, so send the whole conversation");
    Chat chat(call);
    if (const std::string text = body["instructions"].text(); !text.empty()) chat.add_message("system", text);
    if (const Field input = body["input"].required(); input.is_text())
        chat.add_message("user", input.text());
    else
        for (const Field& item : input.items()) read_response_item(item, chat);
    // Agents also list tools that the provider runs, such as a search. The model is not offered those.
    for (const Field& tool : body["tools"].items())
        if (tool["type"].text() == "function") chat.add_tool(tool["name"], tool["description"], tool["parameters"]);
    chat.read_tool_choice(body["tool_choice"]);
    chat.parallel_calls = body["parallel_tool_calls"].boolean(true);
    chat.set_effort(body["reasoning"]["effort"]);
    chat.shape = read_format(body["text"]["format"]);
    return chat;
}

class ResponseWriter : public Writer {
public:
    explicit ResponseWriter(const Call& call)
        : id_(random_id("")),
          response_({{"id", "resp_" + id_},
                     {"object", "response"},
                     {"created_at", unix_time()},
                     {"model", call.model.name},
                     {"status", "in_progress"},
                     {"output", Json::array()},
                     {"error", nullptr},
                     {"incomplete_details", nullptr},
                     {"store", false},
                     {"tools", Json::array()},
                     {"tool_choice", "auto"},
                     {"parallel_tool_calls", true}}) {
        for (const char* echoed : {"instructions", "tools", "tool_choice", "parallel_tool_calls", "temperature",
                                   "top_p", "max_output_tokens", "metadata", "text", "reasoning"})
            if (const Field field = call.body[echoed]) response_[echoed] = field.json();
    }

    Json whole(std::span<const Answer> answers) override {
        const Answer& answer = answers[0];
        const Completion& counts = answer.completion;
        Json response = response_;
        for (size_t i = 0; i < answer.blocks.size(); i++) response["output"].push_back(finished_item(answer, i));
        response["status"] = answer.cut_off() ? "incomplete" : "completed";
        if (answer.cut_off()) response["incomplete_details"] = {{"reason", "max_output_tokens"}};
        response["usage"] = {{"input_tokens", counts.prompt_tokens},
                             {"input_tokens_details", {{"cached_tokens", counts.cached_tokens}}},
                             {"output_tokens", counts.generated_tokens},
                             {"output_tokens_details", {{"reasoning_tokens", answer.reasoning_tokens}}},
                             {"total_tokens", counts.prompt_tokens + counts.generated_tokens}};
        return response;
    }

    std::string open(std::span<const Answer> /*answers*/) override {
        const std::string created = event("created", {{"response", response_}});
        return created + event("in_progress", {{"response", response_}});
    }

    std::string update(const Update& update) override {
        std::string part;
        for (const auto& [index, opens, text] : update.additions) {
            const Block& block = update.answer.blocks[index];
            if (opens && index > 0) part += close_item(update.answer, index - 1);
            if (opens) part += open_item(block, index);
            if (!text.empty()) part += text_event(block, index, "delta", {{"delta", text}});
        }
        return part;
    }

    std::string close(std::span<const Answer> answers) override {
        const Answer& answer = answers[0];
        const std::string part = answer.blocks.empty() ? "" : close_item(answer, answer.blocks.size() - 1);
        return part + event(answer.cut_off() ? "incomplete" : "completed", {{"response", whole(answers)}});
    }

    std::string failure(const Json& error) override {
        response_["status"] = "failed";
        response_["error"] = {{"code", "server_error"}, {"message", error["error"]["message"]}};
        return event("failed", {{"response", response_}});
    }

private:
    std::string item_id(const Block& block, size_t index) const {
        const char* kind = block.kind == Block::Kind::call ? "fc" : block.kind == Block::Kind::content ? "msg" : "rs";
        return fmt::format("{}_{}{}", kind, id_, index);
    }

    static Json part_json(const Block& block, const std::string& text) {
        if (block.kind == Block::Kind::reasoning) return {{"type", "reasoning_text"}, {"text", text}};
        return {{"type", "output_text"}, {"text", text}, {"annotations", Json::array()}, {"logprobs", Json::array()}};
    }

    Json empty_item(const Block& block, size_t index) const {
        Json item = {{"id", item_id(block, index)}, {"status", "in_progress"}};
        if (block.kind == Block::Kind::call)
            item.update({{"type", "function_call"}, {"call_id", block.id}, {"name", block.name}, {"arguments", ""}});
        else if (block.kind == Block::Kind::content)
            item.update({{"type", "message"}, {"role", "assistant"}, {"content", Json::array()}});
        else
            item.update({{"type", "reasoning"}, {"summary", Json::array()}, {"content", Json::array()}});
        return item;
    }

    Json finished_item(const Answer& answer, size_t index) const {
        const Block& block = answer.blocks[index];
        Json item = empty_item(block, index);
        item["status"] = answer.cut_off() && index + 1 == answer.blocks.size() ? "incomplete" : "completed";
        if (block.kind == Block::Kind::call)
            item["arguments"] = block.text;
        else
            item["content"].push_back(part_json(block, block.text));
        return item;
    }

    std::string event(std::string_view type, const Json& fields) {
        Json json = {{"type", fmt::format("response.{}", type)}, {"sequence_number", events_++}};
        json.update(fields);
        return typed_event(json);
    }

    std::string item_event(const Block& block, size_t index, std::string_view type, Json fields) {
        fields.update({{"item_id", item_id(block, index)}, {"output_index", index}});
        if (block.kind != Block::Kind::call) fields["content_index"] = 0;
        return event(type, fields);
    }

    std::string text_event(const Block& block, size_t index, std::string_view stage, Json fields) {
        if (block.kind == Block::Kind::content) fields["logprobs"] = Json::array();
        const char* what = block.kind == Block::Kind::call      ? "function_call_arguments"
                           : block.kind == Block::Kind::content ? "output_text"
                                                                : "reasoning_text";
        return item_event(block, index, fmt::format("{}.{}", what, stage), std::move(fields));
    }

    std::string open_item(const Block& block, size_t index) {
        std::string part = event("output_item.added", {{"output_index", index}, {"item", empty_item(block, index)}});
        if (block.kind != Block::Kind::call)
            part += item_event(block, index, "content_part.added", {{"part", part_json(block, "")}});
        return part;
    }

    std::string close_item(const Answer& answer, size_t index) {
        const Block& block = answer.blocks[index];
        std::string part;
        if (block.kind == Block::Kind::call) {
            part = text_event(block, index, "done", {{"name", block.name}, {"arguments", block.text}});
        } else {
            part = text_event(block, index, "done", {{"text", block.text}});
            part += item_event(block, index, "content_part.done", {{"part", part_json(block, block.text)}});
        }
        return part + event("output_item.done", {{"output_index", index}, {"item", finished_item(answer, index)}});
    }

    std::string id_;
    Json response_;
    int64_t events_ = 0;
};

}  // namespace

Status openai_response(Call& call) {
    Generation generation = read_settings(call, call.body);
    SKIFF_TRY(set_chat(call, read_response_chat(call), generation));
    return generate(call, generation, std::make_unique<ResponseWriter>(call));
}

}  // namespace skiff::server
