// Vulkan's loader, opened at run time, and the one instance that all devices share.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <string>
#include <vector>

#include "base/result.h"

namespace skiff::vulkan {

// VK_KHR_cooperative_matrix, which is newer than the headers of some systems.
struct MatrixFeatures {
    VkStructureType type = static_cast<VkStructureType>(1000506000);
    void* pNext = nullptr;
    VkBool32 offered = VK_FALSE, robust_access = VK_FALSE;
};
struct MatrixKind {
    enum Element : uint32_t { f16, f32 };
    static constexpr uint32_t subgroup_scope = 3;
    VkStructureType type = static_cast<VkStructureType>(1000506001);
    void* pNext = nullptr;
    uint32_t m, n, k;
    Element left, right, addend, result;
    VkBool32 saturates;
    uint32_t scope;
};

// clang-format off
#define SKIFF_VULKAN_FUNCTIONS(X) \
    X(AllocateCommandBuffers) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) X(CmdBindPipeline) \
    X(CmdCopyBuffer) X(CmdDispatch) X(CmdFillBuffer) X(CmdPipelineBarrier) X(CmdPushConstants) X(CmdResetQueryPool) \
    X(CmdWriteTimestamp) X(CreateBuffer) X(CreateCommandPool) X(CreateComputePipelines) X(CreateDevice) \
    X(CreateFence) X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateQueryPool) X(CreateShaderModule) \
    X(DestroyBuffer) X(DestroyCommandPool) X(DestroyDevice) X(DestroyFence) X(DestroyPipeline) \
    X(DestroyPipelineCache) X(DestroyPipelineLayout) X(DestroyQueryPool) X(DestroyShaderModule) \
    X(EndCommandBuffer) X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices) X(FreeMemory) \
    X(GetBufferDeviceAddress) X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetFenceStatus) \
    X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceProperties) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties) X(GetPipelineCacheData) \
    X(GetQueryPoolResults) X(MapMemory) X(QueueBindSparse) X(QueueSubmit) X(QueueWaitIdle) X(ResetCommandPool) \
    X(ResetFences) X(WaitForFences)
// clang-format on

struct Functions {
#define SKIFF_DECLARE(name) PFN_vk##name name;
    SKIFF_VULKAN_FUNCTIONS(SKIFF_DECLARE)
#undef SKIFF_DECLARE
    VkResult (*matrix_kinds)(VkPhysicalDevice, uint32_t*, MatrixKind*);  // null without the extension
};

// Filled by the first successful physical_devices().
extern Functions vk;

// Discrete GPUs first and software last. Fails with the reason if there is none.
const Result<std::vector<VkPhysicalDevice>>& physical_devices();

// "the device was lost while running kernels"
Status check(VkResult result, std::string_view doing);

// What a function that is called once for a count and once for the items gives.
template <class Item, class Function, class... Arguments>
std::vector<Item> list_of(Function function, Arguments... arguments) {
    uint32_t count = 0;
    function(arguments..., &count, nullptr);
    std::vector<Item> items(count);
    if (count > 0) function(arguments..., &count, items.data());
    items.resize(count);
    return items;
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name);

}  // namespace skiff::vulkan
