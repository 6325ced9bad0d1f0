#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "base/numeric.h"
#include "device/memory.h"

namespace skiff {

// Hands out offsets in a workspace whose size is not fixed yet, reusing the lowest gap that fits.
class Arena {
public:
    int64_t take(int64_t bytes) {
        bytes = round_up(std::max<int64_t>(bytes, 1), tensor_alignment);
        int64_t offset = 0;
        for (const auto& [begin, end] : taken_) {
            if (begin - offset >= bytes) break;
            offset = end;
        }
        taken_[offset] = offset + bytes;
        size_ = std::max(size_, offset + bytes);
        return offset;
    }
    void give_back(int64_t offset) { taken_.erase(offset); }
    int64_t size() const { return size_; }

private:
    std::map<int64_t, int64_t> taken_;
    int64_t size_ = 0;
};

}  // namespace skiff
