// A device that runs the portable GPU kernels on the CPU, with every access checked.
#pragma once

#include "device/registry.h"
#include "kernels/portable.h"

namespace skiff {

Backend interpreter_backend();

// The device as it would be on a GPU with these traits.
std::unique_ptr<Device> make_interpreter(const GpuTraits& gpu);

}  // namespace skiff
