#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace skiff {

// Without the white space at both ends.
std::string_view trim(std::string_view text);

// The parts between separators, each trimmed. Empty ones are kept, so there is always one.
std::vector<std::string_view> split(std::string_view text, char separator);

std::string to_lower_ascii(std::string_view text);

// Text from a file or a server, made fit for one line of a terminal: control characters and bytes that are not UTF-8
// are spelled as escapes.
std::string printable(std::string_view text, size_t max_bytes = 100);

// All of the text, as std::from_chars reads it.
std::optional<double> parse_double(std::string_view text);

// "4.58 GiB"
std::string format_bytes(int64_t bytes);

// An environment variable's value; an empty one counts as unset.
std::optional<std::string> environment(const char* name);

}  // namespace skiff
