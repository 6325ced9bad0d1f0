#include "base/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>

namespace skiff {
namespace {

// /dev/stdout leads to a regular file when the shell redirects it, yet renaming onto it would replace the link.
bool is_stream(const std::string& path) {
    struct stat info = {};
    if (stat(path.c_str(), &info) != 0) return false;
    return !S_ISREG(info.st_mode) || path.starts_with("/dev/std") || path.starts_with("/dev/fd/") ||
           path.starts_with("/proc/self/fd/");
}

}  // namespace

Result<std::string> read_file(const std::string& path) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(
        path == "-" ? fdopen(dup(STDIN_FILENO), "rb") : std::fopen(path.c_str(), "rbe"), std::fclose);
    if (!file) return fail("cannot open {}: {}", path, std::strerror(errno));
    std::string contents;
    std::array<char, 1 << 16> chunk;
    while (const size_t count = std::fread(chunk.data(), 1, chunk.size(), file.get()))
        contents.append(chunk.data(), count);
    if (std::ferror(file.get())) return fail("cannot read {}: {}", path, std::strerror(errno));
    return contents;
}

AtomicFile::AtomicFile(int descriptor, std::string path, std::string temporary)
    : descriptor_(descriptor), path_(std::move(path)), temporary_(std::move(temporary)) {}

AtomicFile::AtomicFile(AtomicFile&& other) noexcept
    : AtomicFile(std::exchange(other.descriptor_, -1), std::move(other.path_), std::exchange(other.temporary_, {})) {}

AtomicFile::~AtomicFile() {
    if (descriptor_ >= 0) close(descriptor_);
    if (!temporary_.empty()) unlink(temporary_.c_str());
}

Result<AtomicFile> AtomicFile::create(const std::string& path) {
    const bool direct = is_stream(path);
    std::string temporary = direct ? "" : fmt::format("{}.{:08x}.part", path, std::random_device()());
    const int descriptor = direct ? open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)
                                  : open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) return fail("cannot create {}: {}", path, std::strerror(errno));
    return AtomicFile(descriptor, path, std::move(temporary));
}

Error AtomicFile::write_error() const { return fail("cannot write {}: {}", path_, std::strerror(errno)); }

Status AtomicFile::write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
        const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
        if (written < 0 && errno != EINTR) return write_error();
        if (written > 0) bytes = bytes.subspan(written);
    }
    return {};
}

Status AtomicFile::commit() {
    if (temporary_.empty()) return {};
    if (fsync(descriptor_) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0) return write_error();
    temporary_.clear();
    return {};
}

Status write_file(const std::string& path, std::span<const std::byte> bytes) {
    SKIFF_ASSIGN(AtomicFile file, AtomicFile::create(path));
    SKIFF_TRY(file.write(bytes));
    return file.commit();
}

}  // namespace skiff
