// How each family of models writes reasoning and tool calls. The parser and the grammar both work from this.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace skiff {

// The fixed text around names and values. In it \v stands for an optional space or line break, and \a for a call's id.
using Glue = std::string_view;
constexpr char glue_space = '\v', glue_id = '\a';
constexpr size_t call_id_length = 9;
constexpr std::string_view call_id_bytes = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

constexpr std::string_view white_space_bytes = " \t\r\n";
constexpr std::string_view tool_name_stops = " \t\r\n\"<>[{\\";

// The calls are: an opener, name, name end, arguments, call end, [next call, name, ...], calls' end.
struct ReplyStyle {
    struct Opener {
        std::string_view trigger;  // in free text, it begins the calls
        Glue rest;
        bool only_at_start = false;
    };

    // Each argument is: key_open, key, an infix, value, padding, close, after.
    struct Tags {
        Glue key_open, string_infix, value_infix;
        std::string_view padding, close;
        Glue after;
    };

    std::string_view name;
    std::vector<std::string_view> signs;  // its templates hold all of these
    std::string_view reasoning_open = "<think>", reasoning_close = "</think>";
    std::vector<Opener> openers;
    std::vector<Glue> name_ends = {""}, call_ends = {""};
    Glue next_call;  // empty if a reply has one call at most
    Glue calls_end;
    std::string_view quote;  // around strings, where arguments are not quite JSON
    std::optional<Tags> tags;
    bool has_channels = false;  // a header before each message says what it is
    bool needs_short_ids = false;

    // Everything that the model may write for the style's sake.
    std::vector<std::string_view> spellings() const;
};

// gpt-oss's markers.
namespace harmony {
constexpr std::string_view start = "<|start|>", channel = "<|channel|>", constrain = "<|constrain|>",
                           message = "<|message|>", end = "<|end|>", recipient = "to=functions.";
}

// Null if the template is of no known style.
const ReplyStyle* find_reply_style(std::string_view template_source);
// What other models are asked to write.
const ReplyStyle& fallback_reply_style();

}  // namespace skiff
