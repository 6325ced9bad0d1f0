#pragma once

#include "backends/vulkan/commands.h"
#include "backends/vulkan/pipelines.h"
#include "device/plan.h"

namespace skiff::vulkan {

// A schedule's pipelines, and a command buffer that runs them all.
class RecordedPlan : public Plan {
public:
    struct Recording {
        std::vector<std::unique_ptr<GpuBuffer>> tables;  // of addresses, where there are too many to push
        Owned<VkCommandPool> pool;
        VkCommandBuffer commands = VK_NULL_HANDLE;
    };

    static Result<std::unique_ptr<RecordedPlan>> create(Gpu& gpu, Pipelines& pipelines, Schedule schedule,
                                                        const KernelOf& kernel_of);
    ~RecordedPlan() override;

    // It is recorded again only when the bindings change.
    Result<VkCommandBuffer> commands_for(const Bindings& bindings);
    // Steps run one at a time, with a timestamp before each and one after the last.
    Result<Recording> record_timed(const Bindings& bindings, VkQueryPool timestamps) const {
        return record(bindings, timestamps);
    }

private:
    struct Dispatch {
        VkPipeline pipeline;
        std::array<uint32_t, 3> workgroups;
        std::vector<Argument> arguments;
        std::vector<bool> writes;  // for each argument
    };

    RecordedPlan(Gpu& gpu, VkPipelineLayout layout, Schedule schedule)
        : Plan(std::move(schedule)), gpu_(gpu), layout_(layout), dispatches_(this->schedule().steps.size()) {}
    Result<Recording> record(const Bindings& bindings, VkQueryPool timestamps) const;
    Status push_addresses(Recording& recording, std::vector<VkDeviceAddress> addresses) const;

    Gpu& gpu_;
    VkPipelineLayout layout_;
    std::vector<std::vector<Dispatch>> dispatches_;  // by step
    Recording recording_;
    Bindings recorded_bindings_;
};

}  // namespace skiff::vulkan
