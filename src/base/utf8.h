#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace skiff {

// What a text starts with: a character, or the bytes that one U+FFFD should replace.
struct Utf8Character {
    enum class State { valid, invalid, cut_short };

    State state = State::invalid;
    size_t size = 1;
    char32_t code_point = 0xFFFD;

    bool valid() const { return state == State::valid; }
};

// `text` is not empty.
Utf8Character first_character(std::string_view text);

// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view text);

std::string replace_invalid_utf8(std::string_view text);

void append_utf8(std::string& text, char32_t code_point);

}  // namespace skiff
