#pragma once

#include "backends/cpu/target.h"
#include "device/registry.h"

namespace skiff {

// Its device uses the fastest instruction set that the processor has, or the one that SKIFF_CPU names.
Backend cpu_backend();

namespace cpu {

Result<std::unique_ptr<Device>> open(const Target& target, const DeviceOptions& options);

}  // namespace cpu
}  // namespace skiff
