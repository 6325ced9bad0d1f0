// An open device: its queue and its kinds of memory.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <type_traits>

#include "backends/vulkan/capabilities.h"

namespace skiff::vulkan {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// Where memory should lie. The host maps the last two, and needs no flushes for them.
enum class Place { device, upload, download };

class Gpu {
public:
    static Result<std::unique_ptr<Gpu>> open(VkPhysicalDevice physical, Capabilities capabilities);
    Gpu(const Gpu&) = delete;
    ~Gpu();

    VkDevice device() const { return device_; }
    const Capabilities& capabilities() const { return capabilities_; }
    std::string_view name() const { return capabilities_.properties.deviceName; }
    int64_t free_memory() const;

    // For the many pairs of functions such as vkCreateFence and vkDestroyFence.
    template <class Info, class Handle>
    Result<Owned<Handle>> create(VkResult (*make)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                                 void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                                 const std::type_identity_t<Info>& info, std::string_view doing) const {
        Handle handle = VK_NULL_HANDLE;
        SKIFF_TRY(check(make(device_, &info, nullptr, &handle), doing));
        return Owned<Handle>(handle, [device = device_, destroy](Handle own) { destroy(device, own, nullptr); });
    }

    Result<Owned<VkDeviceMemory>> allocate(int64_t bytes, uint32_t allowed_types, Place place);
    Result<Owned<VkFence>> create_fence() const;
    Result<Owned<VkCommandPool>> create_command_pool() const;

    // The fence, if any, is signalled when these and all earlier commands are done.
    Status submit(std::span<const VkCommandBuffer> commands, VkFence fence);
    Status bind_sparse(VkBuffer buffer, const VkSparseMemoryBind& range);
    // Resets the fence too.
    Status wait(VkFence fence) const;
    void wait_until_idle();

private:
    Gpu(VkPhysicalDevice physical, Capabilities capabilities, VkDevice device);
    std::optional<uint32_t> memory_type(uint32_t allowed_types, Place place) const;

    VkPhysicalDevice physical_;
    Capabilities capabilities_;
    VkDevice device_;
    VkPhysicalDeviceMemoryProperties memory_;
    std::atomic<int64_t> allocated_bytes_ = 0;  // in Place::device
    std::mutex queue_mutex_;
    VkQueue queue_ = VK_NULL_HANDLE;
};

}  // namespace skiff::vulkan
