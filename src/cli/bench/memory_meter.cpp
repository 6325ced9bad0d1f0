#include "cli/bench/memory_meter.h"

#include <algorithm>

#include "base/host.h"

namespace skiff::cli {

MemoryMeter::MemoryMeter(const Device& device)
    : device_(device),
      free_at_start_(device.free_memory()),
      least_free_(free_at_start_),
      earlier_host_peak_(peak_resident_memory()) {}

void MemoryMeter::sample() {
    least_free_ = std::min(least_free_, device_.free_memory());
    // The kernel's high-water mark misses nothing, but says nothing of a peak below an earlier one.
    const int64_t high_water = peak_resident_memory();
    peak_host_ = std::max(peak_host_, high_water > earlier_host_peak_ ? high_water : resident_memory());
}

}  // namespace skiff::cli
