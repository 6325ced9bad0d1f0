// Turns a conversation into a prompt with the model's own Jinja template, as transformers does.
#pragma once

#include <ctime>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"
#include "text/jinja/template.h"
#include "text/segments.h"

namespace skiff {

struct ChatOptions {
    const nlohmann::ordered_json* tools = nullptr;      // an array of tool definitions
    const nlohmann::ordered_json* variables = nullptr;  // an object, such as {"enable_thinking": false}
    bool add_generation_prompt = true;
    std::string bos_token;  // the token's text; empty when the model has none
    std::string eos_token;
    std::function<std::tm()> clock;  // for strftime_now; the local time when empty
};

// Cheap to copy, and safe to render from several threads.
class ChatTemplate {
public:
    static Result<ChatTemplate> parse(std::string_view source);

    // `messages` is an array of objects such as {"role": "user", "content": "Hi"}. Only the template's own text, the
    // bos and eos tokens and plain role names come back as trusted.
    Result<std::vector<TextSegment>> render(const nlohmann::ordered_json& messages, const ChatOptions& options) const;

private:
    explicit ChatTemplate(jinja::Template parsed) : template_(std::move(parsed)) {}

    jinja::Template template_;
};

}  // namespace skiff
