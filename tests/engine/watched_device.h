// The CPU, made to act as a small GPU: work waits for finish(), memory is short, and calls are counted.
#pragma once

#include <cstdint>
#include <string>

namespace skiff::test {

struct Watch {
    int64_t free_bytes = int64_t{1} << 30;
    int64_t reserve_unit = 1, loading_bytes = 0;
    bool launches_fail = false;
    bool joins = false;  // its sums with the others are then left out of the counts below
    int64_t joint_sums = 0;
    int64_t tokens_wanting_scratch = 0;  // plans for this many tokens need far more workspace than any other

    int64_t loads = 0, plans = 0, writes = 0, launches = 0, reads = 0, waits = 0;
    int64_t reserved_bytes = 0, read_bytes = 0, allocated_bytes = 0, loaded_bytes = 0;
    int64_t queued_launches = 0;
    int64_t most_busy_devices = 0;  // that had a launch queued, when this one got one
};

constexpr int watched_devices = 3;

// Resets every watch() and gives the back end's name, which is also that of its first device.
std::string watched_device();
Watch& watch(int device = 0);

}  // namespace skiff::test
