#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <vector>

namespace skiff {

// What only snapshots hold counts as room, since they can be dropped.
enum class Holder { sequence, snapshot };

// Reference-counted pages or slots. The lowest free id is taken first, so memory is needed only up to the peak.
class Pool {
public:
    explicit Pool(int64_t capacity) : capacity_(capacity) {}

    // For a sequence. One must be free.
    int32_t take();
    void hold(int32_t id, Holder holder);
    void release(int32_t id, Holder holder);

    bool shared(int32_t id) const { return counts_[id].all > 1; }
    int32_t sequences_holding(int32_t id) const { return counts_[id].sequences; }

    int64_t used() const { return used_; }  // by sequences
    int64_t room() const { return capacity_ - used_; }
    int64_t free() const { return capacity_ - held(); }
    // Every id lies below this when `count` more have been taken.
    int64_t extent_after(int64_t count) const;

private:
    struct Counts {
        int32_t all = 0;
        int32_t sequences = 0;
    };

    int64_t held() const { return std::ssize(counts_) - std::ssize(free_); }

    int64_t capacity_;
    int64_t used_ = 0;
    std::vector<Counts> counts_;  // of those that have ever been taken
    std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> free_;
};

}  // namespace skiff
