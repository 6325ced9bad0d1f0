#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/files.h"
#include "support/test_support.h"
#include "text/chat_template.h"

namespace skiff::test {

using Json = nlohmann::ordered_json;
using Segments = std::vector<TextSegment>;

inline Json read_text_data(const std::string& name) { return Json::parse(must(read_file("tests/text/data/" + name))); }

// `conversation` is laid out like those of data/chat_conversations.json.
inline Result<Segments> render_chat(std::string_view source, const Json& conversation) {
    const auto field = [&](const char* name) { return conversation.contains(name) ? &conversation[name] : nullptr; };
    const auto clock = [] {
        return std::tm{
            .tm_sec = 7, .tm_min = 5, .tm_hour = 14, .tm_mday = 9, .tm_mon = 2, .tm_year = 125, .tm_yday = 67};
    };
    SKIFF_ASSIGN(const auto parsed, ChatTemplate::parse(source));
    return parsed.render(conversation["messages"],
                         {.tools = field("tools"),
                          .variables = field("variables"),
                          .add_generation_prompt = conversation.value("add_generation_prompt", true),
                          .bos_token = "<s>",
                          .eos_token = "</s>",
                          .clock = clock});
}

inline std::string plain_text(const Segments& segments) {
    std::string text;
    for (const TextSegment& segment : segments) text += segment.text;
    return text;
}

// Untrusted text goes between « and ».
inline std::string marked_text(const Segments& segments) {
    std::string text;
    for (const TextSegment& segment : segments) text += segment.trusted ? segment.text : "«" + segment.text + "»";
    return text;
}

}  // namespace skiff::test
