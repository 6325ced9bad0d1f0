#pragma once

#include <string>
#include <string_view>

#include "base/files.h"
#include "support/test_support.h"

namespace skiff::test {

// Writes a file, and the folders above it. Returns its path.
inline std::string put_file(const std::string& path, std::string_view contents) {
    std::filesystem::create_directories(std::filesystem::path(path).parent_path());
    // write_file() waits for the disk, and so does ext4 when a file is overwritten. Some tests write thousands.
    std::filesystem::remove(path);
    std::FILE* file = std::fopen(path.c_str(), "wb");
    const bool written = file && std::fwrite(contents.data(), 1, contents.size(), file) == contents.size();
    if (!file || std::fclose(file) != 0 || !written) throw std::runtime_error("cannot write " + path);
    return path;
}

}  // namespace skiff::test
