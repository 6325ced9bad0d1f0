// The CPU, made to act as a small GPU: work waits for finish(), memory is short, and calls are counted.
#pragma once

#include <cstdint>
#include <string>

namespace skiff::test {

struct Watch {
    int64_t free_bytes = int64_t{1} << 30;
    bool launches_fail = false;
    int64_t tokens_wanting_scratch = 0;  // plans for this many tokens need far more workspace than any other

    int64_t loads = 0, plans = 0, writes = 0, launches = 0, reads = 0, waits = 0;
    int64_t reserved_bytes = 0, read_bytes = 0;
};

// Resets watch() and gives the device's name.
std::string watched_device();
Watch& watch();

}  // namespace skiff::test
