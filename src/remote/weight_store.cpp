#include "remote/weight_store.h"

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include "base/files.h"
#include "base/log.h"

namespace skiff::remote {

namespace fs = std::filesystem;

std::string WeightStore::path_of(const Digest& digest) const {
    std::string path = folder_ + "/";
    for (const std::byte byte : digest) path += fmt::format("{:02x}", static_cast<int>(byte));
    return path;
}

std::optional<SharedBytes> WeightStore::find(const Digest& digest) const {
    if (budget_bytes_ == 0) return std::nullopt;
    const std::string path = path_of(digest);
    const auto file = MappedFile::open(path);
    if (!file) return std::nullopt;
    if (const Result<Digest> actual = digest_of((*file)->bytes()); !actual || *actual != digest) return std::nullopt;
    std::error_code ignored;
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return SharedBytes::in_file(*file, 0, (*file)->bytes().size());
}

void WeightStore::shrink_to(int64_t bytes) {
    struct Entry {
        fs::file_time_type used;
        int64_t bytes;
        fs::path path;
    };
    std::vector<Entry> entries;
    std::error_code ignored;
    used_bytes_ = 0;
    for (const fs::directory_entry& file : fs::directory_iterator(folder_, ignored)) {
        const auto size = static_cast<int64_t>(file.file_size(ignored));
        if (size < 0) continue;
        entries.push_back({file.last_write_time(ignored), size, file.path()});
        *used_bytes_ += size;
    }
    std::ranges::sort(entries, {}, &Entry::used);
    for (auto entry = entries.begin(); entry != entries.end() && *used_bytes_ > bytes; ++entry)
        if (fs::remove(entry->path, ignored)) *used_bytes_ -= entry->bytes;
}

void WeightStore::keep(const Digest& digest, std::span<const std::byte> bytes) {
    const int64_t room = budget_bytes_ - std::ssize(bytes);
    if (room < 0) return;
    const std::lock_guard lock(mutex_);
    if (!used_bytes_ || *used_bytes_ > room) shrink_to(room);
    std::error_code ignored;  // writing names the cause
    fs::create_directories(folder_, ignored);
    if (const Status written = write_file(path_of(digest), bytes))
        *used_bytes_ += std::ssize(bytes);
    else if (!std::exchange(has_warned_, true))
        log_message(LogLevel::warning, "weights are not kept for later loads: {}", written.error().message);
}

}  // namespace skiff::remote
