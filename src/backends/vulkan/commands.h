// Recording commands, with a barrier only where one depends on another.
#pragma once

#include "backends/vulkan/memory.h"

namespace skiff::vulkan {

struct Touch {
    VkDeviceAddress begin, end;
    bool writes;

    static Touch of(BufferRef place, int64_t bytes, bool writes) {
        return {address_of(place), address_of(place) + bytes, writes};
    }
};

// The memory that commands have touched since the last barrier.
class Hazards {
public:
    // Notes the next command's touches, and says whether a barrier must come before it.
    bool needs_barrier(std::span<const Touch> touches);

private:
    std::vector<Touch> pending_;
};

Result<VkCommandBuffer> allocate_commands(const Gpu& gpu, VkCommandPool pool);
// The commands that follow wait for all that were submitted earlier.
Status begin_commands(VkCommandBuffer commands, VkCommandBufferUsageFlags usage);
Status end_commands(VkCommandBuffer commands);

// Later commands of the stages `before` see what earlier ones of the stages `after` wrote.
void add_barrier(VkCommandBuffer commands, VkPipelineStageFlags after, VkPipelineStageFlags before);

}  // namespace skiff::vulkan
