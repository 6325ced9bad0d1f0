#include "text/reply/chat_format.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/grammar/gbnf.h"
#include "text/grammar/json_rules.h"
#include "text/json.h"
#include "text/reply/messages.h"
#include "text/reply/reply_rules.h"

namespace skiff {
namespace {

ChatOptions options_for(const Tokenizer& tokenizer) {
    return {.bos_token = std::string(tokenizer.bos_text()), .eos_token = std::string(tokenizer.eos_text())};
}

std::vector<Token> control_tokens_of(const ReplyStyle& style, const Tokenizer& tokenizer) {
    const std::vector<std::string_view> spellings = style.spellings();
    std::vector<Token> tokens;
    for (Token token = 0; token < tokenizer.size(); ++token) {
        const std::string_view bytes = tokenizer.bytes(token, ControlTokens::shown);
        if (bytes.empty() || !tokenizer.bytes(token).empty() || tokenizer.is_end_of_generation(token)) continue;
        if (std::ranges::any_of(spellings, [&](std::string_view text) { return text.find(bytes) != text.npos; }))
            tokens.push_back(token);
    }
    return tokens;
}

bool prompt_ends_with(const std::vector<TextSegment>& prompt, std::string_view marker) {
    if (prompt.empty()) return false;
    const std::string_view last = prompt.back().text;
    return last.substr(0, last.find_last_not_of(white_space_bytes) + 1).ends_with(marker);
}

Result<ReplyDemands> demands_of(const ChatRequest& request, const nlohmann::ordered_json& tools) {
    ReplyDemands demands = {.needs_call = request.named_tool || request.tool_choice == ToolChoice::required,
                            .parallel_calls = request.parallel_calls && !request.named_tool};
    for (const auto& tool : tools) {
        const auto& name = tool["function"]["name"].get_ref<const std::string&>();
        if (request.named_tool ? name == *request.named_tool : request.tool_choice != ToolChoice::none)
            demands.tools.push_back({name, &tool["function"]["parameters"]});
    }
    if (request.named_tool && demands.tools.empty())
        return fail("tool_choice names '{}', which is not among the tools", printable(*request.named_tool));
    if (demands.needs_call && demands.tools.empty()) return fail("tool_choice requires a call, but there are no tools");
    return demands;
}

// All that the reply's rules depend on.
std::string grammar_key(const ChatRequest& request, const ReplySyntax& syntax, const ReplyDemands& demands) {
    std::string key = fmt::format("reply {} {} {} {} {}\n", syntax.style->name, syntax.starts_in_reasoning,
                                  syntax.may_open_reasoning, demands.needs_call, demands.parallel_calls);
    for (const Tool& tool : demands.tools)
        key += fmt::format("tool {} {}\n", tool.name, compact_json(*tool.parameters));
    if (request.json_schema) key += "schema " + compact_json(*request.json_schema);
    if (request.gbnf) key += "gbnf " + *request.gbnf;
    return key;
}

}  // namespace

struct ChatFormat::Traits {
    ChatTemplate chat_template;
    GrammarCompiler compiler;
    const ReplyStyle& style;
    TemplateAbilities abilities;
    bool reasons;
    std::vector<Token> markers;
};

Result<ChatFormat> ChatFormat::create(std::string_view template_source, GrammarCompiler compiler) {
    SKIFF_ASSIGN(ChatTemplate chat_template, ChatTemplate::parse(template_source));
    const ReplyStyle* known = find_reply_style(template_source);
    const ReplyStyle& style = known ? *known : fallback_reply_style();
    const TemplateAbilities abilities = try_template(chat_template, known, options_for(compiler.tokenizer()));
    const bool reasons = template_source.find(style.reasoning_close) != std::string_view::npos;
    std::vector<Token> markers = control_tokens_of(style, compiler.tokenizer());
    return ChatFormat(std::make_shared<const Traits>(
        Traits{std::move(chat_template), std::move(compiler), style, abilities, reasons, std::move(markers)}));
}

std::string_view ChatFormat::style_name() const { return traits_->style.name; }

Result<PreparedChat> ChatFormat::prepare(const ChatRequest& request) const {
    const ReplyStyle& style = traits_->style;
    const Tokenizer& tokenizer = traits_->compiler.tokenizer();
    if (request.json_schema && request.gbnf) return fail("give either a JSON Schema or a grammar, not both");
    if (request.json_schema) SKIFF_TRY(check_json_depth(*request.json_schema, "the JSON Schema"));
    const nlohmann::ordered_json absent;
    SKIFF_ASSIGN(const auto tools, complete_tools(request.tools ? *request.tools : absent));
    SKIFF_ASSIGN(ReplyDemands demands, demands_of(request, tools));
    SKIFF_ASSIGN(const auto messages,
                 adapt_messages(request.messages ? *request.messages : absent, tools, style, traits_->abilities));

    ChatOptions options = options_for(tokenizer);
    options.tools = !tools.empty() && traits_->abilities.shows_tools ? &tools : nullptr;
    options.variables = request.variables;
    options.add_generation_prompt = request.add_generation_prompt;
    PreparedChat prepared = {.markers = traits_->markers};
    SKIFF_ASSIGN(prepared.prompt, traits_->chat_template.render(messages, options));

    const bool constrained = request.json_schema || request.gbnf;
    ReplySyntax syntax = {
        .style = &style,
        .starts_in_reasoning = !style.has_channels && prompt_ends_with(prepared.prompt, style.reasoning_open),
        .extract_reasoning = request.extract_reasoning,
        .content_is_constrained = constrained};
    if (constrained || demands.needs_call)
        syntax.may_open_reasoning = traits_->reasons && !prompt_ends_with(prepared.prompt, style.reasoning_close);
    size_t schema_steps = 0;
    for (const Tool& tool : demands.tools) {
        SKIFF_ASSIGN(syntax.tools[tool.name], style.tags ? argument_types(tool, schema_steps) : ArgumentTypes());
    }

    if (constrained || !tools.empty()) {
        const auto write = [&](grammar::Rules& rules) {
            rules.markers = traits_->markers;
            if (request.json_schema) demands.content = grammar::json_rule(rules, *request.json_schema);
            if (request.gbnf) demands.content = grammar::read_gbnf(rules, *request.gbnf, tokenizer);
            return reply_rule(rules, syntax, demands);
        };
        SKIFF_ASSIGN(prepared.grammar, traits_->compiler.from_rules(grammar_key(request, syntax, demands), write));
    }
    prepared.syntax = std::make_shared<const ReplySyntax>(std::move(syntax));
    return prepared;
}

}  // namespace skiff
