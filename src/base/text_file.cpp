#include "base/text_file.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstdint>
#include <cstdio>

#include "base/files.h"
#include "base/utf8.h"

namespace skiff {
namespace {

using namespace std::string_view_literals;

int64_t line_after(std::string_view text) { return std::ranges::count(text, '\n') + 1; }

Result<std::string> decode_utf16(std::string_view bytes, std::endian order) {
    if (bytes.size() % 2 != 0) return fail("the UTF-16 text is cut short in the middle of a character");
    const auto take_unit = [&]() -> char32_t {
        const char32_t first = static_cast<uint8_t>(bytes[0]);
        const char32_t second = static_cast<uint8_t>(bytes[1]);
        bytes.remove_prefix(2);
        return order == std::endian::big ? (first << 8) | second : (second << 8) | first;
    };
    std::string text;
    while (!bytes.empty()) {
        char32_t code_point = take_unit();
        if (code_point >= 0xD800 && code_point <= 0xDFFF) {
            const char32_t low = bytes.empty() ? 0 : take_unit();
            if (code_point >= 0xDC00 || low < 0xDC00 || low > 0xDFFF) {
                return fail("the UTF-16 text has half a surrogate pair on line {}", line_after(text));
            }
            code_point = 0x10000 + ((code_point - 0xD800) << 10) + (low - 0xDC00);
        }
        append_utf8(text, code_point);
    }
    return text;
}

// Mostly Latin text in UTF-16 has a zero in every other byte, and so can pass for UTF-8.
bool looks_like_utf16(std::string_view bytes) {
    size_t zeros[2] = {};
    for (size_t i = 0; i < bytes.size(); ++i) zeros[i % 2] += bytes[i] == 0;
    const auto [fewer, more] = std::minmax(zeros[0], zeros[1]);
    return bytes.size() % 2 == 0 && more >= 2 && more - fewer > bytes.size() / 4;
}

bool has_utf16_mark(std::string_view bytes) { return bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF"); }

Result<std::string> to_utf8(std::string_view bytes, int64_t earlier_lines) {
    if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) {
        return fail("the text is UTF-32; save it as UTF-8");
    }
    if (has_utf16_mark(bytes))
        return decode_utf16(bytes.substr(2), bytes[0] == '\xFF' ? std::endian::little : std::endian::big);
    if (looks_like_utf16(bytes)) return fail("the text looks like UTF-16 without a byte-order mark; save it as UTF-8");

    if (bytes.starts_with("\xEF\xBB\xBF")) bytes.remove_prefix(3);
    if (const size_t valid = valid_utf8_prefix(bytes); valid < bytes.size()) {
        return fail("the text is not UTF-8 (byte 0x{:02X} on line {}); save it as UTF-8",
                    static_cast<uint8_t>(bytes[valid]), earlier_lines + line_after(bytes.substr(0, valid)));
    }
    return std::string(bytes);
}

Result<std::string> decode_lines(std::string_view saved, int64_t earlier_lines) {
    SKIFF_ASSIGN(std::string text, to_utf8(saved, earlier_lines));
    size_t kept = std::min(text.find('\r'), text.size());
    for (size_t i = kept; i < text.size(); i++)
        if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
    text.resize(kept);
    return text;
}

std::string read_input_through(int last) {
    std::string bytes;
    for (int byte = std::getchar(); byte != EOF; byte = std::getchar()) {
        bytes += static_cast<char>(byte);
        if (byte == last) break;
    }
    return bytes;
}

struct Escape {
    char byte;
    size_t length;
};

std::optional<Escape> leading_escape(std::string_view text) {
    if (text.size() < 2 || text[0] != '\\') return std::nullopt;
    switch (text[1]) {
        case 'n': return Escape{'\n', 2};
        case 'r': return Escape{'\r', 2};
        case 't': return Escape{'\t', 2};
        case '\'':
        case '"':
        case '\\': return Escape{text[1], 2};
        case 'x': {
            if (text.size() < 4) return std::nullopt;
            const char* digits = &text[2];
            uint8_t byte = 0;
            if (std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) return std::nullopt;
            return Escape{static_cast<char>(byte), 4};
        }
        default: return std::nullopt;
    }
}

}  // namespace

Result<std::string> decode_text(std::string_view saved) { return decode_lines(saved, 0); }

Result<std::string> read_text_file(const std::string& path) {
    SKIFF_ASSIGN(const std::string bytes, read_file(path));
    Result<std::string> text = decode_text(bytes);
    if (!text) return text.error().within(path == "-" ? "standard input" : path);
    return text;
}

Result<std::optional<std::string>> StandardInputLines::next() {
    if (taken_ == text_.size()) {
        std::string bytes = read_input_through('\n');
        if (bytes.empty()) return std::optional<std::string>();
        if (has_utf16_mark(bytes)) bytes += read_input_through(EOF);  // there that byte may be half of any character
        Result<std::string> text = decode_lines(bytes, lines_given_);
        if (!text) return text.error().within("standard input");
        text_ = *std::move(text);
        taken_ = 0;
    }
    const size_t begin = taken_, end = std::min(text_.find('\n', begin), text_.size());
    taken_ = std::min(end + 1, text_.size());
    lines_given_++;
    return std::optional<std::string>(text_.substr(begin, end - begin));
}

std::string process_escapes(std::string_view text) {
    std::string result;
    while (!text.empty()) {
        const Escape next = leading_escape(text).value_or(Escape{text[0], 1});
        result += next.byte;
        text.remove_prefix(next.length);
    }
    return result;
}

}  // namespace skiff
