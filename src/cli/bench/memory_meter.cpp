#include "cli/bench/memory_meter.h"

#include <algorithm>
#include <cstdlib>

#include "base/files.h"

namespace skiff::cli {
namespace {

// A size from the kernel's account of this process; 0 if there is none.
int64_t status_bytes(std::string_view field) {
    const Result<std::string> status = read_file("/proc/self/status");
    const size_t place = status ? status->find(field) : std::string::npos;
    return place == std::string::npos ? 0 : std::strtoll(status->c_str() + place + field.size(), nullptr, 10) * 1024;
}

}  // namespace

MemoryMeter::MemoryMeter(const Device& device)
    : device_(device),
      free_at_start_(device.free_memory()),
      least_free_(free_at_start_),
      earlier_host_peak_(status_bytes("VmHWM:")) {}

void MemoryMeter::sample() {
    least_free_ = std::min(least_free_, device_.free_memory());
    // The kernel's high-water mark misses nothing, but says nothing of a peak below an earlier one.
    const int64_t high_water = status_bytes("VmHWM:");
    peak_host_ = std::max(peak_host_, high_water > earlier_host_peak_ ? high_water : status_bytes("VmRSS:"));
}

}  // namespace skiff::cli
