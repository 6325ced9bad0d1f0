#pragma once

#include <map>

#include "backends/vulkan/memory.h"
#include "device/device.h"

namespace skiff::vulkan {

// Host memory that the device reaches by itself. Streams pass all other through a staging buffer.
class PinnedMemory {
public:
    Result<std::unique_ptr<HostBuffer>> allocate(Gpu& gpu, int64_t bytes);
    std::optional<BufferRef> find(std::span<const std::byte> bytes) const;

private:
    class Pinned;
    mutable std::mutex mutex_;
    std::map<const std::byte*, GpuBuffer*, std::greater<>> buffers_;  // by their first byte
};

Result<std::unique_ptr<Stream>> make_stream(Gpu& gpu, const PinnedMemory& pinned);

}  // namespace skiff::vulkan
