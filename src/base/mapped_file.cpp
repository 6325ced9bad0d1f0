#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace skiff {
namespace {

Result<std::span<const std::byte>> map_descriptor(int descriptor) {
    struct stat info = {};
    if (fstat(descriptor, &info) != 0) return Error{std::strerror(errno)};
    if (S_ISDIR(info.st_mode)) return fail("it is a folder");
    if (!S_ISREG(info.st_mode)) return fail("it is not a regular file");
    if (info.st_size == 0) return std::span<const std::byte>();
    void* address = mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (address == MAP_FAILED) return fail("mapping it failed: {}", std::strerror(errno));
    return std::span(static_cast<const std::byte*>(address), info.st_size);
}

}  // namespace

Result<std::shared_ptr<const MappedFile>> MappedFile::open(const std::string& path) {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail("cannot open {}: {}", path, std::strerror(errno));
    const auto bytes = map_descriptor(descriptor);
    close(descriptor);
    if (!bytes) return bytes.error().within("cannot read " + path);
    return std::shared_ptr<const MappedFile>(new MappedFile(*bytes));
}

MappedFile::~MappedFile() {
    if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void MappedFile::release(std::span<const std::byte> part) const {
    if (part.empty()) return;
    const size_t offset = part.data() - bytes_.data();
    const size_t lead = offset % sysconf(_SC_PAGESIZE);
    madvise(const_cast<std::byte*>(part.data() - lead), part.size() + lead, MADV_DONTNEED);
}

}  // namespace skiff
