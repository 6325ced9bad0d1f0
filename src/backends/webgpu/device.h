#pragma once

#include "backends/webgpu/gpu.h"
#include "device/registry.h"

namespace skiff::webgpu {

// The back end on any implementation of WebGPU. SKIFF_WEBGPU_WITHOUT names features to leave unused.
Result<std::unique_ptr<Device>> make_device(std::unique_ptr<Gpu> gpu, const DeviceOptions& options);

}  // namespace skiff::webgpu
