#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace skiff {

// Normalization form C. Bytes that are not UTF-8 pass through.
std::string to_nfc(std::string_view text);

// One character's canonical decomposition.
std::u32string decomposed(char32_t code_point);

// Unicode's categories Cc, Cf and Co; Mn; P; and all others.
enum class CharacterKind { control, accent, punctuation, other };
CharacterKind kind_of(char32_t code_point);

char32_t to_lower(char32_t code_point);
bool is_white_space(char32_t code_point);

// How many bytes of Unicode white space the text starts or ends with.
size_t leading_white_space(std::string_view text);
size_t trailing_white_space(std::string_view text);

}  // namespace skiff
