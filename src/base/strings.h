#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace skiff {

std::string to_lower_ascii(std::string_view text);

// "4.58 GiB"
std::string format_bytes(int64_t bytes);

// An environment variable's value; an empty one counts as unset.
std::optional<std::string> environment(const char* name);

}  // namespace skiff
