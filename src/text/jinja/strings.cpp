#include "text/jinja/strings.h"

#include <algorithm>
#include <cstring>

namespace skiff::jinja {
namespace {

size_t find_from(std::string_view text, std::string_view part, size_t offset) {
    if (offset > text.size()) return std::string_view::npos;
    if (part.empty()) return offset;
    // Unlike string_view::find, memmem is linear in the worst case.
    const void* match = memmem(text.data() + offset, text.size() - offset, part.data(), part.size());
    return match ? static_cast<size_t>(static_cast<const char*>(match) - text.data()) : std::string_view::npos;
}

// The characters not yet taken from either end of a text.
struct Window {
    std::string_view text;
    size_t begin = 0;
    size_t end = text.size();

    bool empty() const { return begin >= end; }

    template <class Predicate>
    void drop_while(Side side, Predicate matches) {
        while (!empty()) {
            const Character next = side == Side::left ? character_at(text, begin) : character_before(text, end);
            Sandbox::spend(1);
            if (!matches(next)) return;
            if (side == Side::left) {
                begin = next.end;
            } else {
                end = next.begin;
            }
        }
    }
};

Items split_words(const Text& text, int64_t limit, Side side) {
    Items words;
    Window rest{text.bytes()};
    while (true) {
        rest.drop_while(side, [](Character next) { return is_space(next.code); });
        if (rest.empty()) break;
        const Window before = rest;
        const bool last = std::ssize(words) == limit;
        rest.drop_while(side, [&](Character next) { return last || !is_space(next.code); });
        words.emplace_back(side == Side::left ? text.slice(before.begin, rest.begin)
                                              : text.slice(rest.end, before.end));
    }
    if (side == Side::right) std::reverse(words.begin(), words.end());
    return words;
}

}  // namespace

std::vector<size_t> find_matches(std::string_view text, std::string_view part, int64_t limit, Side side) {
    Sandbox::spend((text.size() + part.size()) / 32);
    std::vector<size_t> offsets;
    if (side == Side::right) {
        Sandbox::spend_scanning(text.size() + part.size());
        offsets = find_matches(std::string(text.rbegin(), text.rend()), std::string(part.rbegin(), part.rend()), limit);
        for (size_t& offset : offsets) offset = text.size() - offset - part.size();
        std::reverse(offsets.begin(), offsets.end());
        return offsets;
    }
    Allocation allocation;
    for (size_t offset = 0; std::ssize(offsets) != limit;) {
        offset = find_from(text, part, offset);
        if (offset == std::string_view::npos) break;
        allocation.grow(2 * sizeof offset);
        offsets.push_back(offset);
        if (offset == text.size()) break;
        offset = part.empty() ? character_at(text, offset).end : offset + part.size();
    }
    return offsets;
}

Text strip(const Text& text, const Value& characters, Side side) {
    const auto unwanted = [&](Character next) {
        if (characters.is(Kind::none)) return is_space(next.code);
        return !find_matches(characters.bytes(), text.bytes().substr(next.begin, next.end - next.begin), 1).empty();
    };
    Window rest{text.bytes()};
    if (side != Side::right) rest.drop_while(Side::left, unwanted);
    if (side != Side::left) rest.drop_while(Side::right, unwanted);
    return text.slice(rest.begin, rest.end);
}

Items split(const Text& text, const Value& separator, int64_t limit, Side side) {
    if (separator.is(Kind::none)) return split_words(text, limit, side);
    if (separator.text().empty()) reject("cannot split at an empty separator");
    Items parts;
    size_t begin = 0;
    for (const size_t offset : find_matches(text.bytes(), separator.bytes(), limit, side)) {
        parts.emplace_back(text.slice(begin, offset));
        begin = offset + separator.text().size();
    }
    parts.emplace_back(text.slice(begin, text.size()));
    return parts;
}

Items split_lines(const Text& text, bool keep_ends) {
    Items lines;
    for (Window rest{text.bytes()}; !rest.empty();) {
        const size_t begin = rest.begin;
        rest.drop_while(Side::left, [](Character next) { return !is_line_break(next.code); });
        const size_t end = rest.begin;
        if (!rest.empty()) rest.begin = rest.text.substr(end, 2) == "\r\n" ? end + 2 : character_at(rest.text, end).end;
        lines.emplace_back(text.slice(begin, keep_ends ? rest.begin : end));
    }
    return lines;
}

Text join(const Items& strings, const Text& separator) {
    Text result;
    for (const Value& string : strings) {
        if (&string != strings.data()) result.append(separator);
        result.append(string.text());
    }
    return result;
}

Text replace(const Text& text, std::string_view old_part, const Text& new_part, int64_t limit) {
    Text result;
    size_t begin = 0;
    for (const size_t offset : find_matches(text.bytes(), old_part, limit)) {
        result.append(text, begin, offset);
        result.append(new_part);
        begin = offset + old_part.size();
    }
    result.append(text, begin, text.size());
    return result;
}

Text pad(const Text& text, int64_t width, const Text& fill, Side side) {
    if (count_characters(fill.bytes()) != 1) reject("the fill must be one character");
    const int64_t length = count_characters(text.bytes());
    const int64_t missing = std::max(width, length) - length;
    int64_t left = side == Side::left ? missing : 0;
    if (side == Side::both) left = missing / 2 + (missing & width & 1);
    Text result = fill.repeated(left);
    result.append(text);
    result.append(fill.repeated(missing - left));
    return result;
}

Text change_case(const Text& text, LetterCase letter_case) {
    return text.rewritten(
        [&](Character next, std::string& out) { append_in_case(out, text.bytes(), next, letter_case); });
}

Text capitalize_words(const Text& text, LetterCase initial_case, bool (*ends_word)(char32_t)) {
    bool initial = true;
    return text.rewritten([&](Character next, std::string& out) {
        append_in_case(out, text.bytes(), next, initial ? initial_case : LetterCase::lower);
        initial = ends_word(next.code);
    });
}

Text capitalize(const Text& text) {
    return capitalize_words(text, LetterCase::title, [](char32_t) { return false; });
}

bool is_in_case(std::string_view text, LetterCase letter_case) {
    bool any_cased = false;
    Window rest{text};
    rest.drop_while(Side::left, [&](Character next) {
        any_cased = any_cased || is_cased(next.code);
        return letter_case == LetterCase::upper ? !is_lower(next.code) : !is_upper(next.code);
    });
    return any_cased && rest.empty();
}

Text escape_html(const Text& text) {
    return text.rewritten([](Character next, std::string& out) {
        switch (next.code) {
            case '&': out = "&amp;"; break;
            case '<': out = "&lt;"; break;
            case '>': out = "&gt;"; break;
            case '"': out = "&#34;"; break;
            case '\'': out = "&#39;"; break;
            default: break;
        }
    });
}

}  // namespace skiff::jinja
