#include "base/utf8.h"

#include <cstdint>

namespace skiff {

Utf8Character first_character(std::string_view text) {
    using State = Utf8Character::State;
    const auto lead = static_cast<uint8_t>(text[0]);
    if (lead < 0x80) return {State::valid, 1, lead};
    if (lead < 0xC2 || lead > 0xF4) return {State::invalid, 1};

    const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
    uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    char32_t code_point = lead & (0x7FU >> size);
    for (size_t i = 1; i < size; ++i) {
        if (i == text.size()) return {State::cut_short, i};
        const auto byte = static_cast<uint8_t>(text[i]);
        if (byte < lowest || byte > highest) return {State::invalid, i};
        code_point = (code_point << 6) | (byte & 0x3FU);
        lowest = 0x80;
        highest = 0xBF;
    }
    return {State::valid, size, code_point};
}

size_t valid_utf8_prefix(std::string_view text) {
    size_t length = 0;
    while (length < text.size()) {
        const Utf8Character character = first_character(text.substr(length));
        if (!character.valid()) break;
        length += character.size;
    }
    return length;
}

std::string replace_invalid_utf8(std::string_view text) {
    std::string result;
    while (!text.empty()) {
        const Utf8Character character = first_character(text);
        append_utf8(result, character.code_point);
        text.remove_prefix(character.size);
    }
    return result;
}

void append_utf8(std::string& text, char32_t code_point) {
    if (code_point < 0x80) {
        text += static_cast<char>(code_point);
        return;
    }
    const int continuations = code_point < 0x800 ? 1 : code_point < 0x10000 ? 2 : 3;
    text += static_cast<char>((0xFF80U >> continuations) | (code_point >> (6 * continuations)));
    for (int i = continuations - 1; i >= 0; --i) text += static_cast<char>(0x80U | ((code_point >> (6 * i)) & 0x3FU));
}

}  // namespace skiff
