#include "text/reply/argument_reader.h"

#include <nlohmann/json.hpp>

#include "text/json.h"

namespace skiff {
namespace {

// A value that has no quotes: JSON or one of Python's words if the types allow that, and otherwise a string.
std::string bare_value_as_json(std::string_view text, grammar::Types types) {
    ReplyCursor trimmed = {text.substr(0, text.find_last_not_of(white_space_bytes) + 1)};
    trimmed.take_white_space();
    const std::string_view word = trimmed.rest;
    const std::string_view json = word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
    const auto value = parse_bounded_json(json, "");
    const bool may_be_string = (types & grammar::string_type) != 0;
    if (value && (!may_be_string || (!value->is_string() && (grammar::type_of(*value) & types) != 0)))
        return std::string(json);
    return '"' + json_escaped(text) + '"';
}

// Copies an object or an array.
class JsonArguments : public ArgumentReader {
public:
    bool read(ReplyCursor& in, std::string& json) override {
        if (depth_ == 0) {
            in.take_white_space();
            if (in.rest.empty()) return false;
            if (in.rest[0] != '{' && in.rest[0] != '[') return json += "{}", true;
        }
        while (!in.rest.empty()) {
            const char byte = in.take(1)[0];
            json += byte;
            if (std::exchange(escaped_, false)) continue;
            escaped_ = in_string_ && byte == '\\';
            if (byte == '"') in_string_ = !in_string_;
            if (in_string_) continue;
            depth_ += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
            if (depth_ == 0) return true;
        }
        return false;
    }

private:
    int64_t depth_ = 0;
    bool in_string_ = false, escaped_ = false;
};

// {city:<|"|>Paris<|"|>,days:[1,2]}
class QuotedArguments : public ArgumentReader {
public:
    explicit QuotedArguments(std::string_view quote) : quote_(quote) {}

    bool read(ReplyCursor& in, std::string& json) override {
        while (true) {
            if (in_string_) {
                const auto [text, closed] = in.take_until({&quote_, 1});
                json += json_escaped(text);
                if (!closed) return false;
            }
            in.take_white_space();
            if (in.rest.empty()) return false;
            if (open_.empty() && in.rest[0] != '{') return json += "{}", true;
            const Found quote = in.take_exactly(quote_);
            if (quote == Found::wait) return false;
            if (quote == Found::yes) {
                json += '"';
                in_string_ = !in_string_;
            } else if (std::string_view("{}[],:").find(in.rest[0]) != std::string_view::npos) {
                punctuate(in.take(1)[0], json);
                if (open_.empty()) return true;
            } else {
                std::string_view word;
                if (in.take_word(at_key_ ? ":" : ",]}", word) != Found::yes) return false;
                json += bare_value_as_json(word, at_key_ ? grammar::string_type : grammar::any_type);
            }
        }
    }

private:
    void punctuate(char byte, std::string& json) {
        json += byte;
        if (byte == '{' || byte == '[') open_ += byte;
        if (byte == '}' || byte == ']') open_.pop_back();
        at_key_ = byte == '{' || (byte == ',' && open_.ends_with('{'));
    }

    std::string_view quote_;
    std::string open_;  // brackets
    bool in_string_ = false, at_key_ = false;
};

// <parameter=city>Paris</parameter>
class TaggedArguments : public ArgumentReader {
public:
    TaggedArguments(const ReplyStyle::Tags& tags, const ArgumentTypes& types)
        : tags_(tags), types_(types), padded_close_(std::string(tags.padding) + std::string(tags.close)) {}

    bool read(ReplyCursor& in, std::string& json) override {
        while (true) {
            if (value_ == Value::none) {
                const Found key = read_key(in, json);
                if (key == Found::wait || (key == Found::no && in.is_whole && is_cut_off(in))) return false;
                if (key == Found::no) return json += has_members_ ? "}" : "{}", true;
            }
            if (!read_value(in, json)) return false;
        }
    }

private:
    enum class Value { none, string, unseen, structured, bare, finished };

    // Whether more text could have made it another argument.
    bool is_cut_off(ReplyCursor in) {
        in.is_whole = false;
        std::string unused;
        return read_key(in, unused) == Found::wait;
    }

    Found read_key(ReplyCursor& in, std::string& json) {
        ReplyCursor ahead = in;
        std::string_view key;
        Found found = ahead.take_glue(tags_.key_open);
        if (found == Found::yes) found = ahead.take_word(tags_.string_infix.substr(0, 1), key);
        if (found != Found::yes) return found;
        found = ahead.take_glue(tags_.string_infix);
        if (tags_.string_infix == tags_.value_infix) {
            const auto listed = types_.listed.find(key);
            allowed_ = listed == types_.listed.end() ? types_.others : listed->second;
        } else {
            allowed_ = found == Found::yes ? grammar::string_type : grammar::any_type & ~grammar::string_type;
            if (found == Found::no) found = ahead.take_glue(tags_.value_infix);
        }
        if (found != Found::yes) return found;

        in = ahead;
        json += fmt::format("{}\"{}\":", std::exchange(has_members_, true) ? ',' : '{', json_escaped(key));
        value_ = (allowed_ & grammar::string_type) == 0 ? Value::unseen : Value::bare;
        if (allowed_ == grammar::string_type) {
            value_ = Value::string;
            json += '"';
        }
        return Found::yes;
    }

    bool read_value(ReplyCursor& in, std::string& json) {
        if (value_ == Value::unseen) {
            in.take_white_space();
            if (in.rest.empty()) return false;
            value_ = in.rest[0] == '{' || in.rest[0] == '[' ? Value::structured : Value::bare;
        }
        if (value_ == Value::structured) {
            if (!structured_.read(in, json)) return false;
            value_ = Value::finished;
        }
        const std::string_view closes[] = {padded_close_, tags_.close};
        const auto [text, close] = in.take_until(closes);
        if (value_ == Value::string) json += json_escaped(text);
        if (value_ == Value::bare) held_ += text;
        if (!close) return false;
        in.take(closes[*close].size());
        if (value_ == Value::string) json += '"';
        if (value_ == Value::bare) json += bare_value_as_json(std::exchange(held_, {}), allowed_);
        value_ = Value::none;
        return true;
    }

    const ReplyStyle::Tags& tags_;
    const ArgumentTypes& types_;
    std::string padded_close_;
    bool has_members_ = false;
    Value value_ = Value::none;
    grammar::Types allowed_ = 0;
    JsonArguments structured_;
    std::string held_;
};

}  // namespace

std::unique_ptr<ArgumentReader> ArgumentReader::create(const ReplyStyle& style, const ArgumentTypes& types) {
    if (style.tags) return std::make_unique<TaggedArguments>(*style.tags, types);
    if (!style.quote.empty()) return std::make_unique<QuotedArguments>(style.quote);
    return std::make_unique<JsonArguments>();
}

}  // namespace skiff
