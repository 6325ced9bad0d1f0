#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/result.h"
#include "base/utf8.h"

namespace skiff {
namespace {

using CodePoints = std::vector<utf8proc_int32_t>;

constexpr auto nfc = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

int combining_class(utf8proc_int32_t code_point) { return utf8proc_get_property(code_point)->combining_class; }

void append_decomposed(CodePoints& code_points, char32_t code_point) {
    std::array<utf8proc_int32_t, 4> parts{};  // no canonical decomposition is longer
    const auto count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code_point), parts.data(), parts.size(), nfc, nullptr);
    SKIFF_ASSERT(count >= 0 && static_cast<size_t>(count) <= parts.size());
    code_points.insert(code_points.end(), parts.begin(), parts.begin() + count);
}

// utf8proc_NFC() would do this too, but it orders a run of marks in quadratic time.
void compose(CodePoints& code_points) {
    const auto is_starter = [](utf8proc_int32_t code_point) { return combining_class(code_point) == 0; };
    for (auto marks = code_points.begin(); marks != code_points.end();) {
        marks = std::find_if_not(marks, code_points.end(), is_starter);
        const auto end = std::find_if(marks, code_points.end(), is_starter);
        if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
        marks = end;
    }
    code_points.resize(utf8proc_normalize_utf32(code_points.data(), std::ssize(code_points), nfc));
}

}  // namespace

std::string to_nfc(std::string_view text) {
    // This vowel composes with nothing, but utf8proc 2.8 lets a Hangul syllable swallow it.
    constexpr char32_t jungseong_o_yae = 0x11A7;

    std::string result;
    CodePoints pending;
    const auto flush = [&] {
        if (pending.size() > 1) compose(pending);
        for (const utf8proc_int32_t code_point : pending) append_utf8(result, code_point);
        pending.clear();
    };
    while (!text.empty()) {
        const Utf8Character character = first_character(text);
        if (!character.valid() || character.code_point < 0x80 || character.code_point == jungseong_o_yae) flush();
        if (character.valid()) {
            append_decomposed(pending, character.code_point);
        } else {
            result += text.substr(0, character.size);
        }
        text.remove_prefix(character.size);
    }
    flush();
    return result;
}

std::u32string decomposed(char32_t code_point) {
    CodePoints parts;
    append_decomposed(parts, code_point);
    return {parts.begin(), parts.end()};
}

CharacterKind kind_of(char32_t code_point) {
    const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code_point));
    if (category >= UTF8PROC_CATEGORY_CC) return CharacterKind::control;
    if (category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO) return CharacterKind::punctuation;
    return category == UTF8PROC_CATEGORY_MN ? CharacterKind::accent : CharacterKind::other;
}

char32_t to_lower(char32_t code_point) { return utf8proc_tolower(static_cast<utf8proc_int32_t>(code_point)); }

bool is_white_space(char32_t code_point) {
    if ((code_point >= '\t' && code_point <= '\r') || code_point == 0x85) return true;
    const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code_point));
    return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

size_t leading_white_space(std::string_view text) {
    size_t length = 0;
    while (length < text.size()) {
        const Utf8Character character = first_character(text.substr(length));
        if (!is_white_space(character.code_point)) break;
        length += character.size;
    }
    return length;
}

size_t trailing_white_space(std::string_view text) {
    size_t kept = 0;
    for (size_t offset = 0; offset < text.size();) {
        const Utf8Character character = first_character(text.substr(offset));
        offset += character.size;
        if (!is_white_space(character.code_point)) kept = offset;
    }
    return text.size() - kept;
}

}  // namespace skiff
