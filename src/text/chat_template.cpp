#include "text/chat_template.h"

#include <algorithm>

#include "text/jinja/from_json.h"
#include "text/jinja/strings.h"
#include "text/jinja/value.h"

namespace skiff {
namespace {

using jinja::Entries;
using jinja::Items;
using jinja::Kind;
using jinja::reject;
using jinja::Text;
using jinja::Value;

constexpr std::string_view error_context = "chat template";

// Some templates spell a marker as '<|' + role + '|>'. A plain name cannot close it or open another.
bool is_plain_name(std::string_view role) {
    return role.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") == role.npos;
}

// Does what transformers does to a message: drops null fields, and offers reasoning under the names templates read.
Value prepare_message(const Value& message) {
    const Value* role = message.is(Kind::dict) ? message.find("role") : nullptr;
    if (!role || !role->is(Kind::string)) reject("each message must be an object with a string 'role'");
    const auto field = [&](std::string_view name) {
        const Value* value = message.find(name);
        return value && !value->is(Kind::none) ? value : nullptr;
    };
    const Value* reasoning = field("reasoning_content");
    if (!reasoning) reasoning = field("thinking");
    if (!reasoning) reasoning = field("reasoning");

    Entries entries;
    if (reasoning) entries.emplace_back(Text("thinking", false), *reasoning);
    for (const auto& [name, value] : message.entries()) {
        if (!value.is(Kind::none)) set_entry(entries, name, value);
    }
    if (reasoning) set_entry(entries, Text("reasoning_content", false), *reasoning);
    set_entry(entries, Value::literal("role"), Text(role->bytes(), is_plain_name(role->bytes())));
    return Value::dict(std::move(entries)).with_trust(false);
}

Items prepare_messages(const nlohmann::ordered_json& json) {
    const Value list = jinja::from_json(json);
    if (!list.is(Kind::list) || !list.truthy()) reject("the messages must be an array of at least one");
    Items messages;
    for (const Value& message : list.items()) messages.push_back(prepare_message(message));
    return messages;
}

Value template_variables(Items messages, const ChatOptions& options) {
    Entries variables;
    const auto set = [&](std::string_view name, const Value& value) {
        set_entry(variables, Value::literal(name), value);
    };
    set("documents", Value::none());
    if (!options.bos_token.empty()) set("bos_token", Value::literal(options.bos_token));
    if (!options.eos_token.empty()) set("eos_token", Value::literal(options.eos_token));

    const Value extra = options.variables ? jinja::from_json(*options.variables) : Value::none();
    if (extra.is(Kind::dict)) {
        for (const auto& [name, value] : extra.entries()) {
            if (name.bytes() == "messages" || name.bytes() == "tools" || name.bytes() == "add_generation_prompt") {
                reject("'{}' cannot be an extra variable", name.bytes());
            }
            set(name.bytes(), value);
        }
    } else if (!extra.is(Kind::none)) {
        reject("the extra variables must be an object");
    }

    const Value tools = options.tools ? jinja::from_json(*options.tools) : Value::none();
    const auto is_object = [](const Value& tool) { return tool.is(Kind::dict); };
    if (!tools.is(Kind::none) &&
        !(tools.is(Kind::list) && std::all_of(tools.items().begin(), tools.items().end(), is_object))) {
        reject("the tools must be an array of objects");
    }
    set("tools", tools);
    set("messages", Value::list(std::move(messages)).with_trust(false));
    set("add_generation_prompt", Value::boolean(options.add_generation_prompt));
    return Value::dict(std::move(variables));
}

Value make_message(std::string_view role, const Value& content) {
    const Entries entries{{Text("role", false), Value::literal(role)}, {Text("content", false), content}};
    return Value::dict(entries).with_trust(false);
}

// The roles of the system and developer messages that open the conversation.
std::vector<std::string_view> instruction_roles(const Items& messages) {
    std::vector<std::string_view> roles;
    for (const Value& message : messages) {
        const std::string_view role = message.find("role")->bytes();
        if (role != "system" && role != "developer") break;
        roles.emplace_back(role == "system" ? "system" : "developer");  // these outlive the messages
    }
    return roles;
}

// Whether the template shows every one of such messages, rather than refusing or dropping some. A trial with
// stand-in texts tells that apart from whatever else it might object to in the real conversation.
bool shows_instructions(const jinja::Template& parsed, const std::vector<std::string_view>& roles,
                        const ChatOptions& options) {
    const auto stand_in = [](size_t index) { return fmt::format("instruction{}marker", index); };
    const auto variables = [&] {
        Items messages;
        for (size_t i = 0; i < roles.size(); ++i) messages.push_back(make_message(roles[i], Text(stand_in(i), false)));
        messages.push_back(make_message("user", Text("Hello", false)));
        return template_variables(std::move(messages), options);
    };
    const auto trial = parsed.render(variables, {options.clock});
    if (!trial) return false;
    std::string prompt;
    for (const TextSegment& segment : *trial) prompt += segment.text;
    size_t offset = 0;
    for (size_t i = 0; i < roles.size() && offset != std::string::npos; ++i) offset = prompt.find(stand_in(i), offset);
    return offset != std::string::npos;
}

Text instruction_text(const Value& message) {
    const Value* content = message.find("content");
    if (!content) return {};
    Text text;
    for (const Value& part : content->is(Kind::list) ? content->iterate() : Items{*content}) {
        const Value* piece = part.is(Kind::dict) ? part.find("text") : &part;
        if (!piece || !piece->is(Kind::string))
            reject("system and developer messages can be merged only if they are text");
        text.append(piece->text());
    }
    return text;
}

Items with_merged_instructions(const Items& messages, size_t count) {
    Items texts;
    for (size_t i = 0; i < count; ++i) {
        if (Text text = instruction_text(messages[i]); !text.empty()) texts.emplace_back(std::move(text));
    }
    Items merged{make_message("system", join(texts, Text("\n\n", false)))};
    merged.insert(merged.end(), messages.data() + count, messages.data() + messages.size());
    return merged;
}

}  // namespace

Result<ChatTemplate> ChatTemplate::parse(std::string_view source) {
    auto parsed = jinja::Template::parse(source);
    if (!parsed) return parsed.error().within(error_context);
    return ChatTemplate(*std::move(parsed));
}

Result<std::vector<TextSegment>> ChatTemplate::render(const nlohmann::ordered_json& messages,
                                                      const ChatOptions& options) const {
    std::vector<std::string_view> roles;
    const auto as_given = [&] {
        Items prepared = prepare_messages(messages);
        roles = instruction_roles(prepared);
        return template_variables(std::move(prepared), options);
    };
    const auto merged = [&] {
        return template_variables(with_merged_instructions(prepare_messages(messages), roles.size()), options);
    };

    auto prompt = template_.render(as_given, {options.clock});
    const bool could_merge = roles.size() > 1 || (roles.size() == 1 && roles[0] != "system");
    if (could_merge && !shows_instructions(template_, roles, options))
        prompt = template_.render(merged, {options.clock});
    if (!prompt) return prompt.error().within(error_context);
    return prompt;
}

}  // namespace skiff
