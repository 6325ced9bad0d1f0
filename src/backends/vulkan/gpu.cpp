#include "backends/vulkan/gpu.h"

#include <algorithm>
#include <chrono>

#include "base/host.h"
#include "base/strings.h"

namespace skiff::vulkan {

Gpu::Gpu(VkPhysicalDevice physical, Capabilities capabilities, VkDevice device)
    : physical_(physical), capabilities_(std::move(capabilities)), device_(device) {
    VkPhysicalDeviceMemoryProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    vk.GetPhysicalDeviceMemoryProperties2(physical, &properties);
    memory_ = properties.memoryProperties;
    vk.GetDeviceQueue(device, capabilities_.queue_family, 0, &queue_);
}

Gpu::~Gpu() { vk.DestroyDevice(device_, nullptr); }

Result<std::unique_ptr<Gpu>> Gpu::open(VkPhysicalDevice physical, Capabilities capabilities) {
    SKIFF_ASSIGN(VkDevice device, create_device(physical, capabilities));
    return std::unique_ptr<Gpu>(new Gpu(physical, std::move(capabilities), device));
}

// Drivers list the plainest of the types with some properties first.
std::optional<uint32_t> Gpu::memory_type(uint32_t allowed_types, Place place) const {
    constexpr VkMemoryPropertyFlags mapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    const VkMemoryPropertyFlags needed = place == Place::device ? 0 : mapped;
    VkMemoryPropertyFlags preferred = 0;
    if (place == Place::device) preferred = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    if (place == Place::download) preferred = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    for (const VkMemoryPropertyFlags flags : {needed | preferred, needed})
        for (uint32_t type = 0; type < memory_.memoryTypeCount; type++)
            if ((allowed_types >> type & 1) && (memory_.memoryTypes[type].propertyFlags & flags) == flags) return type;
    return std::nullopt;
}

int64_t Gpu::free_memory() const {
    // A software device's heap is the host's memory, whatever size it reports.
    if (capabilities_.is_software()) return available_memory();
    const uint32_t heap = memory_.memoryTypes[memory_type(~0u, Place::device).value_or(0)].heapIndex;
    if (!capabilities_.memory_budget)
        return std::max<int64_t>(static_cast<int64_t>(memory_.memoryHeaps[heap].size) - allocated_bytes_, 0);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, &budget};
    vk.GetPhysicalDeviceMemoryProperties2(physical_, &properties);
    return static_cast<int64_t>(budget.heapBudget[heap] - std::min(budget.heapUsage[heap], budget.heapBudget[heap]));
}

Result<Owned<VkDeviceMemory>> Gpu::allocate(int64_t bytes, uint32_t allowed_types, Place place) {
    const std::optional<uint32_t> type = memory_type(allowed_types, place);
    if (!type) return fail("{} has no memory of the kind that a buffer needs", name());
    const VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                             .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, static_cast<VkDeviceSize>(bytes),
                                       *type};
    VkDeviceMemory memory = VK_NULL_HANDLE;
    const VkResult result = vk.AllocateMemory(device_, &info, nullptr, &memory);
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY && place == Place::device)
        return fail("out of memory on {}: {} more are needed, and {} are free", name(), format_bytes(bytes),
                    format_bytes(free_memory()));
    SKIFF_TRY(check(result, fmt::format("allocating {}", format_bytes(bytes))));
    const int64_t counted = place == Place::device ? bytes : 0;
    allocated_bytes_ += counted;
    return Owned<VkDeviceMemory>(memory, [this, counted](VkDeviceMemory own) {
        vk.FreeMemory(device_, own, nullptr);
        allocated_bytes_ -= counted;
    });
}

Result<Owned<VkFence>> Gpu::create_fence() const {
    return create(vk.CreateFence, vk.DestroyFence, {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, "creating a fence");
}

Result<Owned<VkCommandPool>> Gpu::create_command_pool() const {
    return create(vk.CreateCommandPool, vk.DestroyCommandPool,
                  {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = capabilities_.queue_family},
                  "creating a command pool");
}

Status Gpu::submit(std::span<const VkCommandBuffer> commands, VkFence fence) {
    const VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                               .commandBufferCount = static_cast<uint32_t>(commands.size()),
                               .pCommandBuffers = commands.data()};
    const std::lock_guard lock(queue_mutex_);
    return check(vk.QueueSubmit(queue_, 1, &info, fence), "starting kernels");
}

Status Gpu::bind_sparse(VkBuffer buffer, const VkSparseMemoryBind& range) {
    SKIFF_ASSIGN(const Owned<VkFence> fence, create_fence());
    const VkSparseBufferMemoryBindInfo bind = {buffer, 1, &range};
    const VkBindSparseInfo info = {
        .sType = VK_STRUCTURE_TYPE_BIND_SPARSE_INFO, .bufferBindCount = 1, .pBufferBinds = &bind};
    {
        const std::lock_guard lock(queue_mutex_);
        SKIFF_TRY(check(vk.QueueBindSparse(queue_, 1, &info, fence.get()), "giving memory to a buffer"));
    }
    return wait(fence.get());
}

// Waking from a sleep can take a tenth of a fast token's time, so short waits are spent polling.
Status Gpu::wait(VkFence fence) const {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point patience = Clock::now() + std::chrono::milliseconds(capabilities_.is_software() ? 0 : 8);
    VkResult result = VK_NOT_READY;
    while (result == VK_NOT_READY && Clock::now() < patience) result = vk.GetFenceStatus(device_, fence);
    while (result > VK_SUCCESS) result = vk.WaitForFences(device_, 1, &fence, VK_TRUE, UINT64_MAX);
    SKIFF_TRY(check(result, "running kernels"));
    return check(vk.ResetFences(device_, 1, &fence), "resetting a fence");
}

void Gpu::wait_until_idle() {
    const std::lock_guard lock(queue_mutex_);
    vk.QueueWaitIdle(queue_);
}

}  // namespace skiff::vulkan
