#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/utf8.h"
#include "text/jinja/characters.h"
#include "text/jinja/sandbox.h"

namespace skiff::jinja {
namespace {

constexpr size_t max_name_bytes = 256;
constexpr size_t npos = std::string_view::npos;
constexpr std::string_view decimal_digits = "0123456789";

// Jinja reads every kind of line ending as \n, and drops the file's last one.
std::string with_plain_newlines(std::string_view source) {
    std::string result;
    for (size_t i = 0; i < source.size(); ++i) {
        if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
    }
    if (result.ends_with('\n')) result.pop_back();
    return result;
}

class Lexer {
public:
    explicit Lexer(std::string_view source) : source_(source) {}

    std::vector<Token> run() {
        while (offset_ < source_.size()) {
            size_t opening = source_.find('{', offset_);
            while (opening != npos && !is_one_of(opening + 1, "{%#")) opening = source_.find('{', opening + 1);
            read_text(std::min(opening, source_.size()));
            if (opening != npos) read_delimited();
        }
        add(TokenKind::end, "");
        return std::move(tokens_);
    }

private:
    bool is_one_of(size_t offset, std::string_view choices) const {
        return offset < source_.size() && choices.find(source_[offset]) != npos;
    }
    bool has_at(size_t offset, std::string_view text) const {
        return offset <= source_.size() && source_.substr(offset).starts_with(text);
    }

    int line() {
        line_ += static_cast<int>(std::count(source_.begin() + counted_, source_.begin() + offset_, '\n'));
        counted_ = offset_;
        return line_;
    }

    void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line()}); }

    void add_until(TokenKind kind, size_t end) {
        add(kind, source_.substr(offset_, end - offset_));
        offset_ = end;
    }

    // The text before the delimiter at `opening`, less the white space that the delimiter strips.
    void read_text(size_t opening) {
        std::string_view text = source_.substr(offset_, opening - offset_);
        if (is_one_of(opening + 2, "-")) {
            text = text.substr(0, size_without_trailing_space(text));
        } else if (is_one_of(opening + 1, "%#") && !is_one_of(opening + 2, "+")) {
            const size_t last_line = text.rfind('\n') + 1;
            const bool starts_line = last_line > 0 || offset_ == 0 || source_[offset_ - 1] == '\n';
            if (starts_line && skip_space(text, last_line) == text.size()) text = text.substr(0, last_line);
        }
        if (!text.empty()) add(TokenKind::text, text);
        offset_ = opening;
    }

    size_t after_opening(size_t opening) const { return opening + (is_one_of(opening + 2, "-+") ? 3 : 2); }

    // If `closing` is at `offset`, where the text resumes after it and the white space that it strips.
    std::optional<size_t> after_closing(size_t offset, std::string_view closing, bool trims_newline) const {
        if (is_one_of(offset, "-") && has_at(offset + 1, closing)) return skip_space(source_, offset + 3);
        if (trims_newline && is_one_of(offset, "+") && has_at(offset + 1, closing)) return offset + 3;
        if (!has_at(offset, closing)) return std::nullopt;
        return offset + (trims_newline && is_one_of(offset + 2, "\n") ? 3 : 2);
    }

    std::optional<size_t> after_bare_tag(size_t opening, std::string_view name, bool trims_newline) const {
        const size_t begin = skip_space(source_, after_opening(opening));
        if (!has_at(begin, name)) return std::nullopt;
        return after_closing(skip_space(source_, begin + name.size()), "%}", trims_newline);
    }

    void read_delimited() {
        if (has_at(offset_, "{#")) return skip_comment();
        if (has_at(offset_, "{{")) return read_code(TokenKind::output_begin, TokenKind::output_end, "}}");
        if (const auto body = after_bare_tag(offset_, "raw", false)) return read_raw(*body);
        read_code(TokenKind::tag_begin, TokenKind::tag_end, "%}");
    }

    void skip_comment() {
        const size_t body = after_opening(offset_);
        size_t closing = source_.find("#}", body);
        if (closing == npos) reject_at(line(), "a comment is not closed");
        if (closing > body && is_one_of(closing - 1, "-+")) --closing;
        offset_ = *after_closing(closing, "#}", true);
    }

    void read_raw(size_t body) {
        for (size_t opening = source_.find("{%", body); opening != npos; opening = source_.find("{%", opening + 2)) {
            if (const auto end = after_bare_tag(opening, "endraw", true)) {
                offset_ = body;
                read_text(opening);
                offset_ = *end;
                return;
            }
        }
        reject_at(line(), "'raw' is not closed");
    }

    void read_code(TokenKind begin, TokenKind end, std::string_view closing) {
        const int first_line = line();
        add_until(begin, after_opening(offset_));
        int open_braces = 0;  // within a dict, }} closes only that
        while ((offset_ = skip_space(source_, offset_)) < source_.size()) {
            if (const auto next = after_closing(offset_, closing, end == TokenKind::tag_end);
                next && open_braces <= 0) {
                add(end, closing);
                offset_ = *next;
                return;
            }
            open_braces += is_one_of(offset_, "{") - is_one_of(offset_, "}");
            read_token();
        }
        reject_at(first_line, "the closing '{}' is missing", closing);
    }

    void read_token() {
        if (is_one_of(offset_, "'\"")) return read_string();
        if (is_one_of(offset_, decimal_digits)) return read_number();
        for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
            if (has_at(offset_, pair)) return add_until(TokenKind::symbol, offset_ + 2);
        }
        if (is_one_of(offset_, "+-*/%~[](){}<>=.:|,")) return add_until(TokenKind::symbol, offset_ + 1);
        size_t end = offset_;
        while (end < source_.size() && (source_[end] == '_' || is_alphanumeric(character_at(source_, end).code))) {
            end = character_at(source_, end).end;
        }
        if (end == offset_) {
            reject_at(line(), "unexpected character U+{:04X}", static_cast<uint32_t>(character_at(source_, end).code));
        }
        if (end - offset_ > max_name_bytes) reject_at(line(), "a name is longer than {} bytes", max_name_bytes);
        add_until(TokenKind::name, end);
    }

    size_t after_digits(size_t offset, std::string_view digits = decimal_digits) const {
        while (is_one_of(offset, digits) || (is_one_of(offset, "_") && is_one_of(offset + 1, digits))) ++offset;
        return offset;
    }

    void read_number() {
        const bool has_base = source_[offset_] == '0' && is_one_of(offset_ + 1, "xXoObB");
        const size_t whole_end = has_base ? after_digits(offset_ + 2, "0123456789abcdefABCDEF") : after_digits(offset_);
        size_t end = whole_end;
        if (!has_base && source_[offset_ - 1] != '.') {  // rows.0.1 is two indices
            if (is_one_of(end, ".") && is_one_of(end + 1, decimal_digits)) end = after_digits(end + 1);
            const size_t exponent = end + (is_one_of(end + 1, "+-") ? 2 : 1);
            if (is_one_of(end, "eE") && is_one_of(exponent, decimal_digits)) end = after_digits(exponent);
        }
        add_until(end == whole_end ? TokenKind::integer : TokenKind::floating, end);
        std::erase(tokens_.back().text, '_');
    }

    void read_string() {
        const int first_line = line();
        const char quote = source_[offset_++];
        std::string value;
        while (offset_ < source_.size() && source_[offset_] != quote) {
            if (const char next = source_[offset_++]; next == '\\' && offset_ < source_.size()) {
                read_escape(value);
            } else {
                value += next;
            }
        }
        if (offset_ == source_.size()) reject_at(first_line, "a string is not closed");
        ++offset_;
        tokens_.push_back({TokenKind::string, std::move(value), first_line});
    }

    void read_escape(std::string& value) {
        constexpr std::string_view letters = "abfnrtv\\'\"";
        constexpr std::string_view meanings = "\a\b\f\n\r\t\v\\'\"";
        const char letter = source_[offset_];
        if (const size_t index = letters.find(letter); index != npos) {
            value += meanings[index];
            ++offset_;
        } else if (letter == '\n') {
            ++offset_;
        } else if (is_one_of(offset_, "xuU")) {
            const size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
            ++offset_;
            if (read_code_point(16, digits, value) != digits) reject_at(line(), "a \\{} escape is cut short", letter);
        } else if (is_one_of(offset_, "01234567")) {
            read_code_point(8, 3, value);
        } else {
            value += '\\';
        }
    }

    // Returns how many digits there were.
    size_t read_code_point(int base, size_t max_digits, std::string& value) {
        const std::string_view digits = source_.substr(offset_, max_digits);
        uint32_t code = 0;
        const auto used = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr - digits.data();
        if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) reject_at(line(), "U+{:X} is not a character", code);
        append_utf8(value, code);
        offset_ += used;
        return used;
    }

    std::string_view source_;
    size_t offset_ = 0;
    size_t counted_ = 0;  // line_ is the line of this offset
    int line_ = 1;
    std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(with_plain_newlines(source)).run(); }

}  // namespace skiff::jinja
