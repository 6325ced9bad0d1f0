// Sums that devices make among themselves, with no trip through the host.
#pragma once

#include "device/device.h"

namespace skiff {

class Collective {
public:
    virtual ~Collective() = default;

    // Replaces the floats at each place by their sum over all places. Both lists have one entry for each device, in the
    // order in which they were joined. It is work on those streams, and does not wait.
    virtual Status all_reduce(std::span<Stream* const> streams, std::span<const BufferRef> places, int64_t floats) = 0;
};

// What a Device also implements if it has that.
class Joinable {
public:
    virtual ~Joinable() = default;

    // It is one of `devices`. The error says why they cannot be joined.
    virtual Status can_join(std::span<Device* const> devices) const = 0;
    virtual Result<std::unique_ptr<Collective>> join(std::span<Device* const> devices) = 0;
};

}  // namespace skiff
