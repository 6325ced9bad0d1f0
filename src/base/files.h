#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "base/result.h"

namespace skiff {

// Reads a file or a pipe to its end. The path "-" is standard input.
Result<std::string> read_file(const std::string& path);

// A file that appears under its name only when it is complete. Dropping it before commit() leaves nothing.
// A path that names a pipe or a device, such as /dev/stdout, is written directly.
class AtomicFile {
public:
    static Result<AtomicFile> create(const std::string& path);
    AtomicFile(AtomicFile&& other) noexcept;
    AtomicFile& operator=(AtomicFile&&) = delete;
    ~AtomicFile();

    Status write(std::span<const std::byte> bytes);
    Status commit();

private:
    AtomicFile(int descriptor, std::string path, std::string temporary);
    Error write_error() const;

    int descriptor_;
    std::string path_;
    std::string temporary_;  // empty when writing directly, and after commit()
};

Status write_file(const std::string& path, std::span<const std::byte> bytes);

}  // namespace skiff
