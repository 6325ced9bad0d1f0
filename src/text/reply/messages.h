// Brings the messages and tools that clients send into the shapes that a template can take.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "text/chat_template.h"
#include "text/reply/style.h"

namespace skiff {

// Found by trying the template on stand-in texts.
struct TemplateAbilities {
    bool shows_system = false;
    bool shows_tools = false;
    bool shows_calls = false;
    bool wants_arguments_as_text = false;
};

// `style` is null if the template has no known one. Its own way with tools is then left unused.
TemplateAbilities try_template(const ChatTemplate& chat_template, const ReplyStyle* style, ChatOptions options);

// Checks them, and fills in the description and the parameters where they are left out.
Result<nlohmann::ordered_json> complete_tools(const nlohmann::ordered_json& tools);

// What the template cannot show of tools and calls is written into the messages' text.
Result<nlohmann::ordered_json> adapt_messages(const nlohmann::ordered_json& messages,
                                              const nlohmann::ordered_json& tools, const ReplyStyle& style,
                                              const TemplateAbilities& abilities);

}  // namespace skiff
