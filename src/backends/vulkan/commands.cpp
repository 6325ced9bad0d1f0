#include "backends/vulkan/commands.h"

#include <algorithm>

namespace skiff::vulkan {

bool Hazards::needs_barrier(std::span<const Touch> touches) {
    // Thousands of independent copies would make the search quadratic.
    constexpr size_t most_pending = 256;
    const bool needed =
        pending_.size() > most_pending || std::ranges::any_of(touches, [&](const Touch& next) {
            return std::ranges::any_of(pending_, [&](const Touch& earlier) {
                return (next.writes || earlier.writes) && next.begin < earlier.end && earlier.begin < next.end;
            });
        });
    if (needed) pending_.clear();
    pending_.insert(pending_.end(), touches.begin(), touches.end());
    return needed;
}

Result<VkCommandBuffer> allocate_commands(const Gpu& gpu, VkCommandPool pool) {
    const VkCommandBufferAllocateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool, .commandBufferCount = 1};
    VkCommandBuffer commands = VK_NULL_HANDLE;
    SKIFF_TRY(check(vk.AllocateCommandBuffers(gpu.device(), &info, &commands), "recording commands"));
    return commands;
}

Status begin_commands(VkCommandBuffer commands, VkCommandBufferUsageFlags usage) {
    const VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = usage};
    SKIFF_TRY(check(vk.BeginCommandBuffer(commands, &info), "recording commands"));
    constexpr VkPipelineStageFlags all = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    add_barrier(commands, all, all);
    return {};
}

Status end_commands(VkCommandBuffer commands) { return check(vk.EndCommandBuffer(commands), "recording commands"); }

void add_barrier(VkCommandBuffer commands, VkPipelineStageFlags after, VkPipelineStageFlags before) {
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER};
    if (after & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT) barrier.srcAccessMask |= VK_ACCESS_SHADER_WRITE_BIT;
    if (after & VK_PIPELINE_STAGE_TRANSFER_BIT) barrier.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
    if (before & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT)
        barrier.dstAccessMask |= VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    if (before & VK_PIPELINE_STAGE_TRANSFER_BIT)
        barrier.dstAccessMask |= VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    if (before & VK_PIPELINE_STAGE_HOST_BIT) barrier.dstAccessMask |= VK_ACCESS_HOST_READ_BIT;
    vk.CmdPipelineBarrier(commands, after, before, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

}  // namespace skiff::vulkan
