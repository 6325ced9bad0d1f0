#include "text/reply/reply_parser.h"

#include <random>
#include <utility>

#include "text/reply/argument_reader.h"
#include "text/text_stream.h"

namespace skiff {
namespace {

std::string random_call_id() {
    std::random_device source;
    uint64_t bits = uint64_t{source()} << 32 | source();
    std::string id;
    for (; id.size() < call_id_length; bits /= call_id_bytes.size()) id += call_id_bytes[bits % call_id_bytes.size()];
    return id;
}

// Holds white space back until text follows it.
struct SpacedText {
    std::string held;
    bool drops_space = false;

    std::string pass(std::string_view text) {
        if (drops_space) text.remove_prefix(std::min(text.size(), text.find_first_not_of(white_space_bytes)));
        const size_t end = text.find_last_not_of(white_space_bytes) + 1;
        if (end == 0) return held += text, "";
        drops_space = false;
        return std::exchange(held, std::string(text.substr(end))).append(text.substr(0, end));
    }

    // Starts another part, which a blank line sets off from any before it.
    void restart(bool has_earlier_part) { *this = {has_earlier_part ? "\n\n" : "", true}; }
};

}  // namespace

class ReplyParser::Reader {
public:
    explicit Reader(std::shared_ptr<const ReplySyntax> syntax)
        : syntax_(std::move(syntax)), style_(*syntax_->style), may_open_reasoning_(syntax_->may_open_reasoning) {
        if (style_.has_channels) {
            reasoning_ends_ = content_ends_ = {harmony::end, harmony::start, harmony::channel};
        } else {
            reasoning_ends_ = {style_.reasoning_close};
            for (const ReplyStyle::Opener& opener : style_.openers) {
                if (!syntax_->tools.empty() && !opener.only_at_start) content_ends_.push_back(opener.trigger);
            }
        }
        if (syntax_->starts_in_reasoning) open_reasoning();
    }

    std::vector<ReplyDelta> read(std::string_view text, bool is_last) {
        buffer_ += is_last ? characters_.finish() : characters_.push(text);
        in_ = {buffer_, is_last};
        while ((this->*place_)()) {
        }
        buffer_.erase(0, buffer_.size() - in_.rest.size());
        if (is_last && !content_.drops_space) emit(ReplyDelta::Kind::content, std::exchange(content_.held, {}));
        return std::exchange(deltas_, {});
    }

    Reply reply;

private:
    using Kind = ReplyDelta::Kind;
    // Reads at one place in the reply. It returns false to wait for more text.
    using Place = bool (Reader::*)();

    bool go_to(Place place) {
        place_ = place;
        return true;
    }

    void emit(Kind kind, const std::string& text) {
        if (text.empty()) return;
        if (kind == Kind::reasoning && !syntax_->extract_reasoning) kind = Kind::content;
        if (kind == Kind::call) reply.calls.push_back({.id = random_call_id(), .name = text});
        if (kind == Kind::arguments) reply.calls.back().arguments += text;
        if (kind == Kind::reasoning) reply.reasoning += text;
        if (kind == Kind::content) reply.content += text;
        if (kind != Kind::call && !deltas_.empty() && deltas_.back().kind == kind)
            deltas_.back().text += text;
        else
            deltas_.push_back({kind, text, kind == Kind::call || kind == Kind::arguments ? reply.calls.size() - 1 : 0});
    }

    bool at_start() {
        ReplyCursor ahead = in_;
        ahead.take_white_space();
        if (ahead.rest.empty() && !ahead.is_whole) return false;
        if (style_.has_channels) {
            const Glue header_starts[] = {"<|", harmony::recipient};
            const Found header = ahead.take_any_glue(header_starts);
            return header != Found::wait && go_to(header == Found::yes ? &Reader::at_header : &Reader::at_content);
        }
        if (const Found found = may_open_reasoning_ ? ahead.take_exactly(style_.reasoning_open) : Found::no;
            found != Found::no) {
            if (found == Found::wait) return false;
            in_ = ahead;
            return open_reasoning();
        }
        if (const Found found = open_first_call(ahead, true); found != Found::no) return found == Found::yes;
        if (syntax_->content_is_constrained) content_ends_.clear();
        return go_to(&Reader::at_content);
    }

    bool open_reasoning() {
        may_open_reasoning_ = false;
        reasoning_.restart(!reply.reasoning.empty());
        if (!syntax_->extract_reasoning) emit(Kind::content, "<think>\n");
        return go_to(&Reader::at_reasoning);
    }

    bool at_reasoning() {
        const auto [text, end] = in_.take_until(reasoning_ends_);
        emit(Kind::reasoning, reasoning_.pass(text));
        if (!end) return false;
        if (!syntax_->extract_reasoning) emit(Kind::content, "\n</think>");
        content_.restart(!reply.content.empty());
        if (style_.has_channels) return go_to(&Reader::at_header);
        in_.take(style_.reasoning_close.size());
        return go_to(&Reader::at_start);
    }

    bool at_content() {
        const auto [text, end] = in_.take_until(content_ends_);
        emit(Kind::content, content_.pass(text));
        if (!end) return false;
        if (style_.has_channels) return go_to(&Reader::at_header);
        const Found call = open_first_call(in_, false);
        if (call == Found::no) emit(Kind::content, content_.pass(in_.take(content_ends_[*end].size())));
        return call != Found::wait;
    }

    // <|start|>assistant<|channel|>commentary to=functions.name <|constrain|>json<|message|>
    bool at_header() {
        ReplyCursor ahead = in_;
        const auto [header, end] = ahead.take_until({&harmony::message, 1});
        if (!end) return false;
        ahead.take(harmony::message.size());
        in_ = ahead;
        const auto word_after = [text = header](std::string_view marker) {
            const size_t start = text.find(marker);
            const std::string_view rest = start == text.npos ? "" : text.substr(start + marker.size());
            return rest.substr(0, rest.find_first_of(tool_name_stops));
        };
        if (const std::string_view name = word_after(harmony::recipient); syntax_->tools.contains(name))
            return open_call(name);
        const std::string_view channel = word_after(harmony::channel);
        if (channel == "analysis") return open_reasoning();
        if (channel == "final" && syntax_->content_is_constrained) content_ends_.clear();
        content_.restart(!reply.content.empty());
        return go_to(&Reader::at_content);
    }

    Found open_first_call(const ReplyCursor& from, bool is_start) {
        for (const ReplyStyle::Opener& opener : style_.openers) {
            if (syntax_->tools.empty() || (opener.only_at_start && !is_start)) continue;
            ReplyCursor ahead = from;
            Found found = ahead.take_exactly(opener.trigger);
            if (found == Found::yes) found = open_call_after(opener.rest, ahead);
            if (found != Found::no) return found;
        }
        return Found::no;
    }

    Found open_call_after(Glue glue, ReplyCursor ahead) {
        Found found = ahead.take_glue(glue);
        if (found != Found::yes) return found;
        ahead.take_white_space();
        std::string_view name;
        if (found = ahead.take_word(tool_name_stops, name); found != Found::yes) return found;
        if (!syntax_->tools.contains(name)) return Found::no;
        if (found = ahead.take_any_glue(style_.name_ends); found != Found::yes) return found;
        in_ = ahead;
        open_call(name);
        return Found::yes;
    }

    bool open_call(std::string_view name) {
        content_.restart(!reply.content.empty());
        emit(Kind::call, std::string(name));
        arguments_ = ArgumentReader::create(style_, syntax_->tools.find(name)->second);
        return go_to(&Reader::at_arguments);
    }

    bool at_arguments() {
        std::string json;
        const bool over = arguments_->read(in_, json);
        emit(Kind::arguments, json);
        return over && go_to(&Reader::at_call_end);
    }

    // Whether the reply was cut off within the glue, which is then not content.
    bool ends_within(Glue glue) const { return ReplyCursor{in_.rest}.take_glue(glue) == Found::wait; }

    bool at_call_end() {
        for (const Glue glue : style_.call_ends) {
            if (ends_within(glue)) return false;
            if (in_.take_glue(glue) == Found::yes) break;
        }
        return go_to(&Reader::after_call);
    }

    bool after_call() {
        if (!style_.next_call.empty()) {
            const Found found = open_call_after(style_.next_call, {in_.rest});
            if (found != Found::no) return found == Found::yes;
        }
        if (ends_within(style_.calls_end)) return false;
        in_.take_glue(style_.calls_end);
        return go_to(&Reader::at_content);
    }

    std::shared_ptr<const ReplySyntax> syntax_;
    const ReplyStyle& style_;
    bool may_open_reasoning_;
    std::vector<std::string_view> reasoning_ends_, content_ends_;

    TextStream characters_;
    std::string buffer_;
    ReplyCursor in_;
    Place place_ = &Reader::at_start;
    SpacedText reasoning_, content_;
    std::unique_ptr<ArgumentReader> arguments_;
    std::vector<ReplyDelta> deltas_;
};

ReplyParser::ReplyParser(std::shared_ptr<const ReplySyntax> syntax)
    : reader_(std::make_unique<Reader>(std::move(syntax))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyDelta> ReplyParser::push(std::string_view text) { return reader_->read(text, false); }
std::vector<ReplyDelta> ReplyParser::finish() { return reader_->read({}, true); }
const Reply& ReplyParser::reply() const { return reader_->reply; }

}  // namespace skiff
