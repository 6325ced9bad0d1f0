// Text that a user supplies, in files and on the command line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"

namespace skiff {

// As UTF-8, with \n for each \r\n. It may be saved as UTF-8 with or without a byte-order mark, or as UTF-16 with one.
Result<std::string> decode_text(std::string_view saved);
Result<std::string> read_text_file(const std::string& path);

// The same text line by line, each as soon as it has arrived. UTF-16 is first read to its end.
class StandardInputLines {
public:
    Result<std::optional<std::string>> next();  // without its newline; nothing after the last

private:
    std::string text_;
    size_t taken_ = 0;
    int64_t lines_given_ = 0;
};

// Replaces \n, \r, \t, \', \", \\ and \xHH. Any other backslash stays.
std::string process_escapes(std::string_view text);

}  // namespace skiff
