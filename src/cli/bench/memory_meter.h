#pragma once

#include <cstdint>

#include "device/device.h"

namespace skiff::cli {

// The most memory used since it was made.
class MemoryMeter {
public:
    explicit MemoryMeter(const Device& device);

    void sample();

    // The resident memory of the whole process.
    int64_t peak_host_bytes() const { return peak_host_; }
    // How far the device's free memory fell. Other programs on the device count too.
    int64_t peak_device_bytes() const { return free_at_start_ - least_free_; }

private:
    const Device& device_;
    int64_t free_at_start_;
    int64_t least_free_;
    int64_t earlier_host_peak_;
    int64_t peak_host_ = 0;
};

}  // namespace skiff::cli
