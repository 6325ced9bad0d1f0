// From a chat request to its prompt, its grammar and the syntax of its reply. docs/tool-calls.md explains.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_template.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply_parser.h"

namespace skiff {

enum class ToolChoice { automatic, none, required };

// The JSON is in the shapes of OpenAI's chat completions, and need only outlive prepare().
struct ChatRequest {
    // Content may be text, null or an array of text parts. A call's arguments may be an object or its text.
    const nlohmann::ordered_json* messages = nullptr;
    const nlohmann::ordered_json* tools = nullptr;      // [{"type": "function", "function": {"name": ...}}]
    const nlohmann::ordered_json* variables = nullptr;  // for the template, such as {"enable_thinking": false}
    bool add_generation_prompt = true;

    ToolChoice tool_choice = ToolChoice::automatic;
    std::optional<std::string> named_tool;  // exactly one call, of this tool
    bool parallel_calls = true;

    // At most one of these. It holds the content; reasoning before it, and calls in its place, stay possible.
    const nlohmann::ordered_json* json_schema = nullptr;
    std::optional<std::string> gbnf;

    bool extract_reasoning = true;  // otherwise it stays in the content, between <think> and </think>
};

struct PreparedChat {
    std::vector<TextSegment> prompt;            // for Tokenizer::encode_segments()
    std::shared_ptr<const Grammar> grammar;     // for Request::grammar; null if nothing is constrained
    std::vector<Token> markers;                 // for Request::markers
    std::shared_ptr<const ReplySyntax> syntax;  // for a ReplyParser, one for each answer
};

// A chat template, and the style in which its model writes reasoning and calls. Cheap to copy, and safe to use from
// many threads.
class ChatFormat {
public:
    static Result<ChatFormat> create(std::string_view template_source, GrammarCompiler compiler);

    // Such as "hermes" or "gpt-oss".
    std::string_view style_name() const;

    // Every error is the request's fault.
    Result<PreparedChat> prepare(const ChatRequest& request) const;

private:
    struct Traits;
    explicit ChatFormat(std::shared_ptr<const Traits> traits) : traits_(std::move(traits)) {}

    std::shared_ptr<const Traits> traits_;
};

}  // namespace skiff
