#include "text/jinja/characters.h"

#include <utf8proc.h>

#include <array>

#include "base/utf8.h"
#include "text/jinja/sandbox.h"

namespace skiff::jinja {
namespace {

constexpr char32_t stray_byte_base = 0xDC00;  // Python's surrogateescape
constexpr char32_t capital_dotted_i = 0x130;
constexpr char32_t capital_sigma = 0x3A3;

utf8proc_category_t category(char32_t code) { return utf8proc_category(static_cast<int32_t>(code)); }

bool ends_word(std::string_view text, Character character) {
    return character.begin > 0 && is_cased(character_before(text, character.begin).code) &&
           (character.end == text.size() || !is_cased(character_at(text, character.end).code));
}

}  // namespace

Character character_at(std::string_view text, size_t offset) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data()) + offset;
    if (*bytes < 0x80) return {*bytes, offset, offset + 1};
    int32_t code = 0;
    const auto size = utf8proc_iterate(bytes, static_cast<utf8proc_ssize_t>(text.size() - offset), &code);
    if (size <= 0) return {stray_byte_base + *bytes, offset, offset + 1};
    return {static_cast<char32_t>(code), offset, offset + static_cast<size_t>(size)};
}

Character character_before(std::string_view text, size_t offset) {
    for (size_t size = 1; size <= 4 && size <= offset; ++size) {
        if ((text[offset - size] & 0xC0) == 0x80) continue;
        if (const Character found = character_at(text, offset - size); found.end == offset) return found;
        break;
    }
    return {stray_byte_base + static_cast<uint8_t>(text[offset - 1]), offset - 1, offset};
}

int64_t count_characters(std::string_view text) {
    Sandbox::spend_scanning(text.size());
    int64_t count = 0;
    for (size_t offset = 0; offset < text.size(); offset = character_at(text, offset).end) ++count;
    return count;
}

size_t character_offset(std::string_view text, int64_t index) {
    size_t offset = 0;
    for (; index > 0 && offset < text.size(); --index) offset = character_at(text, offset).end;
    Sandbox::spend_scanning(offset);
    return offset;
}

size_t skip_space(std::string_view text, size_t offset) {
    const size_t start = offset;
    while (offset < text.size()) {
        const Character next = character_at(text, offset);
        if (!is_space(next.code)) break;
        offset = next.end;
    }
    Sandbox::spend_scanning(offset - start);
    return offset;
}

size_t size_without_trailing_space(std::string_view text) {
    size_t size = text.size();
    while (size > 0) {
        const Character last = character_before(text, size);
        if (!is_space(last.code)) break;
        size = last.begin;
    }
    Sandbox::spend_scanning(text.size() - size);
    return size;
}

bool is_line_break(char32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
           code == 0x2029;
}

bool is_space(char32_t code) {
    return code == '\t' || code == 0x1F || is_line_break(code) || category(code) == UTF8PROC_CATEGORY_ZS;
}

bool is_letter(char32_t code) {
    return category(code) >= UTF8PROC_CATEGORY_LU && category(code) <= UTF8PROC_CATEGORY_LO;
}

bool is_digit(char32_t code) { return category(code) == UTF8PROC_CATEGORY_ND; }
bool is_upper(char32_t code) { return category(code) == UTF8PROC_CATEGORY_LU; }
bool is_lower(char32_t code) { return category(code) == UTF8PROC_CATEGORY_LL; }

bool is_printable(char32_t code) {
    // utf8proc lists the separators and the control categories last, and the unassigned first.
    return code == ' ' || (category(code) != UTF8PROC_CATEGORY_CN && category(code) < UTF8PROC_CATEGORY_ZS);
}

void append_in_case(std::string& out, std::string_view text, Character character, LetterCase letter_case) {
    const auto code = static_cast<int32_t>(character.code);
    if (category(character.code) == UTF8PROC_CATEGORY_CS) {
        out += text[character.begin];
    } else if (letter_case == LetterCase::lower) {
        if (character.code == capital_dotted_i) {
            out += "i\u0307";
        } else if (character.code == capital_sigma && ends_word(text, character)) {
            out += "ς";
        } else {
            append_utf8(out, utf8proc_tolower(code));
        }
    } else {
        // utf8proc has only one-to-one case mappings, but the letters that expand do so in case folding too.
        std::array<int32_t, 4> parts{};
        auto count = utf8proc_decompose_char(code, parts.data(), parts.size(), UTF8PROC_CASEFOLD, nullptr);
        if (count < 2 || count > std::ssize(parts) || is_upper(character.code)) {
            parts[0] = code;
            count = 1;
        }
        for (int i = 0; i < count; ++i) {
            if (letter_case == LetterCase::upper) {
                append_utf8(out, utf8proc_toupper(parts[i]));
            } else {
                append_utf8(out, i == 0 ? utf8proc_totitle(parts[i]) : parts[i]);
            }
        }
    }
}

}  // namespace skiff::jinja
