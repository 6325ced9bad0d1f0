#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace skiff {

// Normalization form C. Bytes that are not UTF-8 pass through.
std::string to_nfc(std::string_view text);

// How many bytes of Unicode white space the text starts or ends with.
size_t leading_white_space(std::string_view text);
size_t trailing_white_space(std::string_view text);

}  // namespace skiff
