#include "kernels/disk_cache.h"

#include <atomic>
#include <filesystem>

#include "base/cache_folder.h"
#include "base/files.h"
#include "base/log.h"

namespace skiff {
namespace {

// An entry is this line and then the value. The 1 is the version of that layout.
std::string header_for(std::string_view key, std::string_view value) {
    return fmt::format("skiff-kernel 1 {} {}\n", fingerprint(key), fingerprint(value));
}

}  // namespace

// 128-bit FNV-1a.
std::string fingerprint(std::string_view text) {
    using Wide = __uint128_t;
    constexpr Wide prime = Wide{1} << 88 | 0x13b;
    Wide hash = Wide{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
    for (const unsigned char byte : text) hash = (hash ^ byte) * prime;
    return fmt::format("{:016x}{:016x}", static_cast<uint64_t>(hash >> 64), static_cast<uint64_t>(hash));
}

DiskCache::DiskCache(std::string_view name) : folder_(cache_folder(name).value_or("")) {}

std::optional<std::string> DiskCache::find(std::string_view key) const {
    if (folder_.empty()) return std::nullopt;
    const Result<std::string> entry = read_file(folder_ + "/" + fingerprint(key));
    if (!entry) return std::nullopt;
    std::string value = entry->substr(entry->find('\n') + 1);
    if (*entry != header_for(key, value) + value) return std::nullopt;
    return value;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
    Status stored = fail("set HOME or SKIFF_CACHE");
    if (!folder_.empty()) {
        std::error_code ignored;  // the write reports the cause
        std::filesystem::create_directories(folder_, ignored);
        const std::string entry = header_for(key, value).append(value);
        stored = write_file(folder_ + "/" + fingerprint(key), std::as_bytes(std::span(entry)));
    }
    static std::atomic<bool> warned = false;
    if (!stored && !warned.exchange(true))
        log_message(LogLevel::warning, "compiled kernels are not being kept: {}", stored.error().message);
}

}  // namespace skiff
