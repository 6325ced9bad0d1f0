#include "text/reply/messages.h"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/strings.h"
#include "text/json.h"

namespace skiff {
namespace {

using Message = nlohmann::ordered_json;
using Messages = nlohmann::ordered_json;

// Empty unless it is a string.
std::string text_member(const nlohmann::ordered_json& json, std::string_view key) {
    const nlohmann::ordered_json* member = json_member(json, key);
    return member && member->is_string() ? member->get<std::string>() : "";
}

void add_paragraph(Message& text, const std::string& paragraph, std::string_view gap = "\n\n") {
    auto& whole = text.get_ref<std::string&>();
    if (!whole.empty() && !paragraph.empty()) whole += gap;
    whole += paragraph;
}

Status flatten_content(Message& content) {
    if (content.is_string()) return {};
    if (!content.is_null() && !content.is_array()) return fail("content must be text or an array of parts");
    Message text = "";
    for (const auto& part : content) {
        const nlohmann::ordered_json* piece = part.is_string() ? &part : json_member(part, "text");
        if (!piece || !piece->is_string())
            return fail("content of type '{}' is not supported, only text", printable(text_member(part, "type")));
        add_paragraph(text, piece->get<std::string>(), "\n");
    }
    content = std::move(text);
    return {};
}

Status settle_call(Message& call) {
    const nlohmann::ordered_json* function = json_member(call, "function");
    if (!function || text_member(*function, "name").empty()) return fail("a tool call needs a function with a name");
    call["type"] = "function";
    Message& arguments = call["function"]["arguments"];
    if (arguments.is_null() || (arguments.is_string() && arguments.get_ref<std::string&>().empty()))
        arguments = Message::object();
    if (arguments.is_string()) {
        SKIFF_ASSIGN(arguments,
                     parse_bounded_json(arguments.get<std::string>(), "the text of a tool call's arguments"));
    }
    if (!arguments.is_object()) return fail("a tool call's arguments must be a JSON object");
    return {};
}

// Afterwards the content is text, and any tool_calls are an array of at least one.
Status settle_message(Message& message) {
    if (text_member(message, "role").empty()) return fail("a message must be an object with a string 'role'");
    SKIFF_TRY(flatten_content(message["content"]));
    if (message["tool_calls"].empty()) return message.erase("tool_calls"), Status();
    if (!message["tool_calls"].is_array()) return fail("tool_calls must be an array");
    for (Message& call : message["tool_calls"]) SKIFF_TRY(settle_call(call));
    return {};
}

// Gives each call an id, and each result the id and the name of its call. A result without one answers the next call.
void link_results(Messages& messages, bool short_ids) {
    // With the ids that were given. The calls lie in one array, so their addresses are in order.
    std::map<const Message*, std::string> unanswered;
    std::multimap<std::string, const Message*> by_id;
    size_t count = 0;
    for (Message& message : messages) {
        if (message.contains("tool_calls")) {
            unanswered.clear();
            by_id.clear();
            for (Message& call : message["tool_calls"]) {
                const std::string id = text_member(call, "id");
                unanswered.emplace(&call, id);
                by_id.emplace(id, &call);
                const bool is_short = id.size() == call_id_length && id.find_first_not_of(call_id_bytes) == id.npos;
                if (id.empty() || (short_ids && !is_short)) call["id"] = fmt::format("call{:05}", ++count);
            }
        } else if (message["role"] == "tool" && !unanswered.empty()) {
            const std::string id = text_member(message, "tool_call_id");
            const auto call = by_id.lower_bound(by_id.contains(id) ? id : unanswered.begin()->second);
            message["tool_call_id"] = (*call->second)["id"];
            if (text_member(message, "name").empty()) message["name"] = (*call->second)["function"]["name"];
            unanswered.erase(call->second);
            by_id.erase(call);
        }
    }
}

// For templates that take one call in a turn: each call gets a turn, followed by its result.
Messages with_single_calls(Messages messages) {
    Messages result = Messages::array();
    for (size_t i = 0; i < messages.size();) {
        Message turn = std::move(messages[i++]);
        if (!turn.contains("tool_calls")) {
            result.push_back(std::move(turn));
            continue;
        }
        std::multimap<std::string, Message> answers;
        for (; i < messages.size() && messages[i]["role"] == "tool"; ++i) {
            const std::string id = text_member(messages[i], "tool_call_id");
            answers.emplace(id, std::move(messages[i]));
        }
        const Message calls = std::move(turn["tool_calls"]);
        for (const Message& call : calls) {
            turn["tool_calls"] = Message::array({call});
            result.push_back(std::exchange(turn, {{"role", "assistant"}, {"content", ""}}));
            if (auto answer = answers.extract(text_member(call, "id"))) result.push_back(std::move(answer.mapped()));
        }
        for (auto& answer : answers) result.push_back(std::move(answer.second));
    }
    return result;
}

// gpt-oss has one place for what comes before a call.
void merge_preambles(Messages& messages) {
    for (Message& message : messages) {
        if (!message.contains("tool_calls") || text_member(message, "reasoning_content").empty()) continue;
        add_paragraph(message["reasoning_content"], text_member(message, "content"));
        message["content"] = "";
    }
}

// A call of the style, around a name and JSON.
std::string spelled_call(const ReplyStyle& style, const std::string& name, const std::string& arguments) {
    if (style.openers.empty() || style.tags) return {};
    std::string text = fmt::format("{}{}{}{}{}{}{}", style.openers[0].trigger, style.openers[0].rest, name,
                                   style.name_ends[0], arguments, style.call_ends[0], style.calls_end);
    for (size_t i = 1; i < text.size(); ++i) {
        if (text[i] == glue_space) text[i] = text[i - 1] == ':' || text[i - 1] == ',' ? ' ' : '\n';
    }
    return text;
}

Messages with_calls_as_text(Messages messages, const ReplyStyle& style) {
    Messages result = Messages::array();
    bool after_result = false;
    for (Message& message : messages) {
        const bool is_result = message["role"] == "tool";
        if (is_result || (after_result && message["role"] == "user")) {
            const std::string text = text_member(message, "content");
            if (!after_result) result.push_back({{"role", "user"}, {"content", ""}});
            add_paragraph(result.back()["content"],
                          is_result ? "<tool_response>\n" + text + "\n</tool_response>" : text, "\n");
        } else {
            for (const Message& call : message.value("tool_calls", Message())) {
                const Message& function = call["function"];
                add_paragraph(message["content"],
                              spelled_call(style, text_member(function, "name"), compact_json(function["arguments"])),
                              "\n");
            }
            message.erase("tool_calls");
            result.push_back(std::move(message));
        }
        after_result = is_result;
    }
    return result;
}

void describe_tools(Messages& messages, const nlohmann::ordered_json& tools, const ReplyStyle& style, bool in_system) {
    std::string text = "You can call these functions:\n";
    for (const auto& tool : tools) text += compact_json(tool["function"]) + "\n";
    if (const std::string example = spelled_call(style, "NAME", R"({"KEY": "VALUE"})"); !example.empty())
        text += "\nTo call one, write its name and its arguments like this:\n" + example;
    if (in_system && messages[0]["role"] != "system" && messages[0]["role"] != "developer")
        messages.insert(messages.begin(), Message{{"role", "system"}, {"content", ""}});
    Message& content = messages[0]["content"];
    if (in_system) return add_paragraph(content, text);
    content = text + "\n\n" + content.get<std::string>();
}

}  // namespace

TemplateAbilities try_template(const ChatTemplate& chat_template, const ReplyStyle* style, ChatOptions options) {
    const auto shows = [&](const Messages& messages, std::string_view stand_in) {
        const auto segments = chat_template.render(messages, options);
        std::string prompt;
        for (size_t i = 0; segments && i < segments->size(); ++i) prompt += (*segments)[i].text;
        return prompt.find(stand_in) != std::string::npos;
    };
    const Message question = {{"role", "user"}, {"content", "Hello"}};
    TemplateAbilities abilities;
    abilities.shows_system = shows({{{"role", "system"}, {"content", "instruction1"}}, question}, "instruction1");
    if (!style) return abilities;

    const auto tools = Messages::parse(R"([{"type": "function", "function": {"name": "tool1", "description": "Tool",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}}}])");
    options.tools = &tools;
    abilities.shows_tools = shows(Messages::array({question}), "tool1");
    auto messages = Messages::parse(R"([{"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [
            {"id": "call00001", "type": "function", "function": {"name": "tool1", "arguments": {"key": "value1"}}}]},
        {"role": "tool", "tool_call_id": "call00001", "name": "tool1", "content": "Done"}])");
    abilities.shows_calls = shows(messages, "value1") && !shows(messages, "'value1'");
    if (abilities.shows_calls) return abilities;
    messages[1]["tool_calls"][0]["function"]["arguments"] = R"({"key": "value1"})";
    abilities.shows_calls = abilities.wants_arguments_as_text = shows(messages, "value1");
    return abilities;
}

Result<nlohmann::ordered_json> complete_tools(const nlohmann::ordered_json& tools) {
    constexpr size_t longest_name = 256;
    if (!tools.is_null() && !tools.is_array()) return fail("the tools must be an array");
    SKIFF_TRY(check_json_depth(tools, "the list of tools"));
    nlohmann::ordered_json complete = tools;
    std::set<std::string> names;
    for (auto& tool : complete) {
        const nlohmann::ordered_json* given = json_member(tool, "function");
        const std::string name = given ? text_member(*given, "name") : "";
        if (name.empty()) return fail("tools[{}] must be a function with a name", names.size());
        const auto is_unfit = [](char byte) {
            return (byte & 0xE0) == 0 || tool_name_stops.find(byte) != std::string::npos;
        };
        if (name.size() > longest_name || std::ranges::any_of(name, is_unfit)) {
            return fail(R"(tool '{}': a name has at most {} bytes, and neither white space nor any of "<>[{{\)",
                        printable(name), longest_name);
        }
        if (!names.insert(name).second) return fail("two tools are called '{}'", printable(name));
        tool["type"] = "function";
        auto& function = tool["function"];
        if (function["description"].is_null()) function["description"] = "";
        auto& parameters = function["parameters"];
        if (parameters.is_null() || (parameters.is_object() && parameters.empty()))
            parameters = {{"type", "object"}, {"properties", Message::object()}};
        if (!parameters.is_object())
            return fail("tool '{}': the parameters must be a JSON Schema object", printable(name));
    }
    return complete;
}

Result<nlohmann::ordered_json> adapt_messages(const nlohmann::ordered_json& messages,
                                              const nlohmann::ordered_json& tools, const ReplyStyle& style,
                                              const TemplateAbilities& abilities) {
    if (!messages.is_array() || messages.empty()) return fail("the messages must be an array of at least one");
    SKIFF_TRY(check_json_depth(messages, "the list of messages"));
    Messages adapted = messages;
    for (size_t i = 0; i < adapted.size(); ++i) {
        if (const Status status = settle_message(adapted[i]); !status)
            return status.error().within(fmt::format("messages[{}]", i));
    }
    link_results(adapted, style.needs_short_ids);
    if (style.has_channels) merge_preambles(adapted);
    if (!abilities.shows_calls)
        adapted = with_calls_as_text(std::move(adapted), style);
    else if (style.next_call.empty())
        adapted = with_single_calls(std::move(adapted));
    for (Message& message : adapted) {
        if (!abilities.wants_arguments_as_text || !message.contains("tool_calls")) continue;
        for (Message& call : message["tool_calls"])
            call["function"]["arguments"] = compact_json(call["function"]["arguments"]);
    }
    if (!tools.empty() && !abilities.shows_tools) describe_tools(adapted, tools, style, abilities.shows_system);
    return adapted;
}

}  // namespace skiff
