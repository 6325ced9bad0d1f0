#include "text/reply/style.h"

#include <algorithm>

namespace skiff {
namespace {

// The first that fits a template counts.
const std::vector<ReplyStyle>& reply_styles() {
    constexpr ReplyStyle::Tags dsml_tags = {.key_open = "<｜DSML｜parameter name=\"",
                                            .string_infix = "\" string=\"true\">",
                                            .value_infix = "\" string=\"false\">",
                                            .close = "</｜DSML｜parameter>",
                                            .after = "\n"};
    static const std::vector<ReplyStyle> styles = {
        {.name = "gpt-oss", .signs = {harmony::channel, harmony::message}, .has_channels = true},
        {.name = "gemma-4",
         .signs = {"<|tool_call>call:"},
         .reasoning_open = "<|channel>thought",
         .reasoning_close = "<channel|>",
         .openers = {{"<|tool_call>", "call:"}},
         .call_ends = {"<tool_call|>"},
         .next_call = "<|tool_call>call:",
         .quote = "<|\"|>"},
        {.name = "deepseek-v3.2",
         .signs = {"｜DSML｜", "function_calls>"},
         .openers = {{"<｜DSML｜function_calls>", "\n<｜DSML｜invoke name=\""}},
         .name_ends = {"\">\n"},
         .call_ends = {"\v</｜DSML｜invoke>"},
         .next_call = "\n<｜DSML｜invoke name=\"",
         .calls_end = "\n</｜DSML｜function_calls>",
         .tags = dsml_tags},
        {.name = "deepseek-v4",
         .signs = {"｜DSML｜"},
         .openers = {{"<｜DSML｜tool_calls>", "\n<｜DSML｜invoke name=\""}},
         .name_ends = {"\">\n"},
         .call_ends = {"\v</｜DSML｜invoke>"},
         .next_call = "\n<｜DSML｜invoke name=\"",
         .calls_end = "\n</｜DSML｜tool_calls>",
         .tags = dsml_tags},
        {.name = "deepseek-v3",
         .signs = {"<｜tool▁calls▁begin｜>", "```json"},
         .openers = {{"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"}},
         .name_ends = {"\n```json\n"},
         .call_ends = {"\n```<｜tool▁call▁end｜>"},
         .next_call = "\v<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
         .calls_end = "<｜tool▁calls▁end｜>"},
        {.name = "deepseek-v3.1",
         .signs = {"<｜tool▁calls▁begin｜>"},
         .openers = {{"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"}},
         .name_ends = {"<｜tool▁sep｜>"},
         .call_ends = {"<｜tool▁call▁end｜>"},
         .next_call = "<｜tool▁call▁begin｜>",
         .calls_end = "<｜tool▁calls▁end｜>"},
        {.name = "glm",
         .signs = {"<tool_call>", "<arg_key>"},
         .openers = {{"<tool_call>", ""}},
         .name_ends = {"\v"},
         .call_ends = {"</tool_call>"},
         .next_call = "\v<tool_call>",
         .tags = {{"<arg_key>", "</arg_key>\v<arg_value>", "</arg_key>\v<arg_value>", "", "</arg_value>", "\v"}}},
        // Qwen3-Coder sometimes leaves out the outer tag.
        {.name = "qwen-xml",
         .signs = {"<tool_call>", "<function=", "<parameter="},
         .openers = {{"<tool_call>", "\n<function="}, {"<function=", ""}},
         .name_ends = {">\n"},
         .call_ends = {"</function>\n</tool_call>", "</function>"},
         .next_call = "\n<tool_call>\n<function=",
         .tags = {{"<parameter=", ">\n", ">\n", "\n", "</parameter>", "\n"}}},
        {.name = "mistral",
         .signs = {"[TOOL_CALLS]", "[ARGS]"},
         .reasoning_open = "[THINK]",
         .reasoning_close = "[/THINK]",
         .openers = {{"[TOOL_CALLS]", ""}},
         .name_ends = {"[ARGS]", "[CALL_ID]\a[ARGS]"},
         .next_call = "[TOOL_CALLS]",
         .needs_short_ids = true},
        {.name = "mistral-nemo",
         .signs = {"[TOOL_CALLS]"},
         .openers = {{"[TOOL_CALLS]", "\v[{\"name\": \""}},
         .name_ends = {"\", \"arguments\": "},
         .call_ends = {"}", ", \"id\": \"\a\"}"},
         .next_call = ", {\"name\": \"",
         .calls_end = "]",
         .needs_short_ids = true},
        {.name = "llama-3",
         .signs = {"<|start_header_id|>", "ipython"},
         .openers = {{"{\"name\":", "\v\"", true},
                     {"{\"type\": \"function\",", " \"name\": \"", true},
                     {"<|python_tag|>", "{\"name\": \""},
                     {"<|python_tag|>", "{\"type\": \"function\", \"name\": \""}},
         .name_ends = {"\",\v\"parameters\":\v"},
         .call_ends = {"}"}},
        {.name = "hermes",
         .signs = {"<tool_call>"},
         .openers = {{"<tool_call>", "\v{\"name\":\v\""}},
         .name_ends = {"\",\v\"arguments\":\v"},
         .call_ends = {"}\v</tool_call>"},
         .next_call = "\v<tool_call>\v{\"name\":\v\""},
    };
    return styles;
}

}  // namespace

std::vector<std::string_view> ReplyStyle::spellings() const {
    if (has_channels) return {harmony::start, harmony::channel, harmony::constrain, harmony::message, harmony::end};
    std::vector<std::string_view> all = {reasoning_open, reasoning_close, next_call, calls_end, quote};
    for (const Opener& opener : openers) all.insert(all.end(), {opener.trigger, opener.rest});
    all.insert(all.end(), name_ends.begin(), name_ends.end());
    all.insert(all.end(), call_ends.begin(), call_ends.end());
    if (tags) all.insert(all.end(), {tags->key_open, tags->string_infix, tags->value_infix, tags->close});
    return all;
}

const ReplyStyle* find_reply_style(std::string_view template_source) {
    const auto is_held = [&](std::string_view sign) { return template_source.find(sign) != std::string_view::npos; };
    for (const ReplyStyle& style : reply_styles()) {
        if (std::ranges::all_of(style.signs, is_held)) return &style;
    }
    return nullptr;
}

const ReplyStyle& fallback_reply_style() { return reply_styles().back(); }

}  // namespace skiff
