#include "cli/run/conversation.h"

#include <nlohmann/json.hpp>

namespace skiff::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr int max_variable_depth = 64;

Result<Json> parse_variables(const std::string& text) {
    if (text.empty()) return Json::object();
    bool too_deep = false;
    const auto limit_depth = [&too_deep](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
        too_deep |= depth > max_variable_depth;
        return !too_deep;
    };
    Json variables = Json::parse(text, limit_depth, false);
    if (too_deep) return fail("--chat-template-kwargs is nested more than {} deep", max_variable_depth);
    if (!variables.is_object()) return fail("--chat-template-kwargs is not a JSON object");
    return variables;
}

}  // namespace

Result<Conversation> Conversation::start(std::string_view template_source, std::string variables, Tokenizer tokenizer,
                                         std::optional<std::string> system_prompt) {
    SKIFF_TRY(parse_variables(variables));
    // Such as the name of a template, or an empty file. It would render the same text whatever is asked.
    if (template_source.find("{{") == std::string_view::npos) {
        return fail("the chat template has no {{{{ }}}} expression, so it is not a Jinja template");
    }
    SKIFF_ASSIGN(ChatTemplate chat_template, ChatTemplate::parse(template_source));
    Conversation conversation(std::move(chat_template), std::move(tokenizer));
    conversation.variables_ = std::move(variables);
    conversation.system_prompt_ = std::move(system_prompt);
    return conversation;
}

Result<std::vector<Token>> Conversation::prompt_for(const std::string& question) const {
    Json messages = Json::array();
    const auto add = [&messages](const char* role, const std::string& content) {
        messages.push_back({{"role", role}, {"content", content}});
    };
    if (system_prompt_) add("system", *system_prompt_);
    for (const Turn& turn : turns_) {
        add("user", turn.question);
        add("assistant", turn.answer);
    }
    add("user", question);

    SKIFF_ASSIGN(const Json variables, parse_variables(variables_));
    const ChatOptions options = {.variables = &variables,
                                 .bos_token = std::string(tokenizer_.bos_text()),
                                 .eos_token = std::string(tokenizer_.eos_text())};
    SKIFF_ASSIGN(const std::vector<TextSegment> segments, template_.render(messages, options));
    return tokenizer_.encode_segments(segments, true);
}

void Conversation::add_turn(std::string question, std::string answer) {
    turns_.push_back({std::move(question), std::move(answer)});
}

}  // namespace skiff::cli
