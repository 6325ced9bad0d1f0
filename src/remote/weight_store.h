// The weights that a worker was sent, on its disk, each in a file named by its SHA-256.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "base/mapped_file.h"
#include "remote/digest.h"

namespace skiff::remote {

// For any number of threads. When it is full, the least recently used go.
class WeightStore {
public:
    // With a budget of 0 it keeps nothing, and touches no folder.
    WeightStore(std::string folder, int64_t budget_bytes) : folder_(std::move(folder)), budget_bytes_(budget_bytes) {}

    // A file that no longer has its digest counts as missing.
    std::optional<SharedBytes> find(const Digest& digest) const;
    // A failure costs only a later upload, and is logged once.
    void keep(const Digest& digest, std::span<const std::byte> bytes);

private:
    std::string path_of(const Digest& digest) const;
    void shrink_to(int64_t bytes);

    std::string folder_;
    int64_t budget_bytes_;
    std::mutex mutex_;
    std::optional<int64_t> used_bytes_;  // known from the first keep()
    bool has_warned_ = false;
};

}  // namespace skiff::remote
