#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace skiff {

// 32 hex digits that tell texts apart. It guards against accidents, not against an adversary.
std::string fingerprint(std::string_view text);

// Compiled kernels, in a folder under SKIFF_CACHE, or else XDG_CACHE_HOME/skiff or ~/.cache/skiff. Entries appear
// atomically and carry a checksum, so processes may share the folder and a damaged entry is merely a miss.
class DiskCache {
public:
    explicit DiskCache(std::string_view name);

    std::optional<std::string> find(std::string_view key) const;
    // A failure costs only a later compilation, so it is a warning, given once.
    void store(std::string_view key, std::string_view value) const;

private:
    std::string folder_;  // empty when there is no place for one
};

}  // namespace skiff
