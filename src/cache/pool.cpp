#include "cache/pool.h"

#include <algorithm>

#include "base/result.h"

namespace skiff {

int32_t Pool::take() {
    SKIFF_ASSERT(free() > 0);
    if (free_.empty()) {
        free_.push(static_cast<int32_t>(counts_.size()));
        counts_.emplace_back();
    }
    const int32_t id = free_.top();
    free_.pop();
    hold(id, Holder::sequence);
    return id;
}

void Pool::hold(int32_t id, Holder holder) {
    counts_[id].all++;
    if (holder == Holder::sequence && counts_[id].sequences++ == 0) used_++;
}

void Pool::release(int32_t id, Holder holder) {
    SKIFF_ASSERT(counts_[id].all > 0);
    if (holder == Holder::sequence && --counts_[id].sequences == 0) used_--;
    if (--counts_[id].all == 0) free_.push(id);
}

int64_t Pool::extent_after(int64_t count) const {
    return std::clamp<int64_t>(held() + count, std::ssize(counts_), capacity_);
}

}  // namespace skiff
