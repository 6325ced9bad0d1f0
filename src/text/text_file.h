// Text that a user supplies: prompts and templates, in files and on the command line.
#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace skiff {

// The file's text as UTF-8. It may be UTF-8 with or without a byte-order mark, or UTF-16 with one.
Result<std::string> read_text_file(const std::string& path);

// Replaces \n, \r, \t, \', \", \\ and \xHH. Any other backslash stays.
std::string process_escapes(std::string_view text);

}  // namespace skiff
