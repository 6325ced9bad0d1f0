// Parts a reply, as it comes, into reasoning, content and tool calls. docs/tool-calls.md explains.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace skiff {

struct ToolCall {
    std::string id;  // random: nine letters and digits, which every template takes back
    std::string name;
    std::string arguments;  // a JSON object, unless the reply was cut off within it
};

struct Reply {
    std::string reasoning;
    std::string content;
    std::vector<ToolCall> calls;
};

struct ReplyDelta {
    enum class Kind {
        reasoning,
        content,
        call,       // begins one: `text` is its whole name
        arguments,  // more of the latest call's
    };

    Kind kind;
    std::string text;  // valid UTF-8, never empty
    size_t call = 0;   // for the last two kinds, the index in Reply::calls
};

// How one request's reply is written. ChatFormat::prepare() makes it.
struct ReplySyntax;

// The deltas add up to reply(), which is the same wherever the text is split. Nothing fails: what is not a call is
// content.
class ReplyParser {
public:
    explicit ReplyParser(std::shared_ptr<const ReplySyntax> syntax);
    ReplyParser(ReplyParser&&) noexcept;
    ReplyParser& operator=(ReplyParser&&) noexcept;
    ~ReplyParser();

    // Takes an Event's text. What may begin a marker is held back.
    std::vector<ReplyDelta> push(std::string_view text);
    // What was held back, once generation has ended.
    std::vector<ReplyDelta> finish();

    const Reply& reply() const;

private:
    class Reader;
    std::unique_ptr<Reader> reader_;
};

}  // namespace skiff
