// Kernels reach buffers by address, so the limit on a binding's size does not apply.
#pragma once

#include "backends/vulkan/gpu.h"
#include "device/memory.h"

namespace skiff::vulkan {

class GpuBuffer : public Buffer {
public:
    VkBuffer handle = VK_NULL_HANDLE;
    int64_t start = 0;            // within the handle, which small weights share
    VkDeviceAddress address = 0;  // of `start`
    std::span<std::byte> mapped;  // unless it is in Place::device
};

inline const GpuBuffer& buffer_of(BufferRef place) { return *static_cast<const GpuBuffer*>(place.buffer); }
inline VkDeviceAddress address_of(BufferRef place) {
    return place.buffer ? buffer_of(place).address + place.offset : 0;
}

Result<std::unique_ptr<GpuBuffer>> allocate_buffer(Gpu& gpu, int64_t bytes, Place place = Place::device);
// Without sparse buffers, all of it is allocated at once.
Result<std::unique_ptr<GpuBuffer>> reserve_buffer(Gpu& gpu, int64_t bytes);

// Packs small buffers that are freed together into few allocations, of which a driver may allow only 4,096.
class WeightAllocator {
public:
    Result<std::unique_ptr<GpuBuffer>> allocate(Gpu& gpu, int64_t bytes);

private:
    std::weak_ptr<GpuBuffer> slab_;
    int64_t used_bytes_ = 0;
};

}  // namespace skiff::vulkan
