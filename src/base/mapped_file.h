#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "base/result.h"

namespace skiff {

#ifdef __wasm__
constexpr bool can_map_files = false;
#else
constexpr bool can_map_files = true;
#endif

// A whole file, mapped read-only.
class MappedFile {
public:
    static Result<std::shared_ptr<const MappedFile>> open(const std::string& path);
    MappedFile(const MappedFile&) = delete;
    MappedFile& operator=(const MappedFile&) = delete;
    ~MappedFile();

    std::span<const std::byte> bytes() const { return bytes_; }

    // Drops a part of bytes() from this process's resident memory. It stays readable.
    void release(std::span<const std::byte> part) const;

private:
    explicit MappedFile(std::span<const std::byte> bytes) : bytes_(bytes) {}
    std::span<const std::byte> bytes_;
};

// Bytes, and whatever keeps them alive.
struct SharedBytes {
    std::span<const std::byte> bytes;
    std::shared_ptr<const void> owner;
    const MappedFile* file = nullptr;  // set when the bytes lie in a mapping, which `owner` holds

    static SharedBytes in_file(const std::shared_ptr<const MappedFile>& file, size_t offset, size_t size) {
        return {file->bytes().subspan(offset, size), file, file.get()};
    }

    template <class Container>
    static SharedBytes adopt(Container container) {
        auto owned = std::make_shared<const Container>(std::move(container));
        return {std::as_bytes(std::span(*owned)), owned};
    }

    SharedBytes slice(size_t offset, size_t size) const { return {bytes.subspan(offset, size), owner, file}; }

    // Call after copying the bytes elsewhere, so that they are not resident twice.
    void release() const {
        if (file) file->release(bytes);
    }
};

}  // namespace skiff
