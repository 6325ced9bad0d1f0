// Python's view of UTF-8 text as code points. A stray byte counts as one character and passes through unchanged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace skiff::jinja {

struct Character {
    char32_t code;
    size_t begin;
    size_t end;
};

Character character_at(std::string_view text, size_t offset);
Character character_before(std::string_view text, size_t offset);
int64_t count_characters(std::string_view text);
// Where the character with this index starts, or the size of the text when there are too few.
size_t character_offset(std::string_view text, int64_t index);

// The offset after the white space that starts at `offset`, and the size without trailing white space.
size_t skip_space(std::string_view text, size_t offset);
size_t size_without_trailing_space(std::string_view text);

bool is_space(char32_t code);
bool is_line_break(char32_t code);
bool is_letter(char32_t code);
bool is_digit(char32_t code);
bool is_upper(char32_t code);
bool is_lower(char32_t code);
bool is_printable(char32_t code);
inline bool is_cased(char32_t code) { return is_upper(code) || is_lower(code); }
inline bool is_alphanumeric(char32_t code) { return is_letter(code) || is_digit(code); }

enum class LetterCase { lower, upper, title };

// One character may become several: the upper case of ß is SS.
void append_in_case(std::string& out, std::string_view text, Character character, LetterCase letter_case);

}  // namespace skiff::jinja
