#include "backends/vulkan/plan.h"

#include <algorithm>

namespace skiff::vulkan {

Result<std::unique_ptr<RecordedPlan>> RecordedPlan::create(Gpu& gpu, Pipelines& pipelines, Schedule schedule,
                                                           const KernelOf& kernel_of) {
    std::unique_ptr<RecordedPlan> plan(new RecordedPlan(gpu, pipelines.layout(), std::move(schedule)));
    SKIFF_TRY(for_each_launch(plan->schedule(), kernel_of, [&](size_t step, PortableLaunch launch) -> Status {
        SKIFF_ASSIGN(VkPipeline pipeline, pipelines.find(*launch.program));
        Dispatch dispatch = {pipeline, launch.workgroups, std::move(launch.arguments)};
        for (const kl::Memory& memory : launch.program->memories)
            if (memory.is_buffer()) dispatch.writes.push_back(memory.space == kl::Space::output);
        plan->dispatches_[step].push_back(std::move(dispatch));
        return {};
    }));
    return plan;
}

RecordedPlan::~RecordedPlan() {
    if (recording_.pool) gpu_.wait_until_idle();
}

Result<VkCommandBuffer> RecordedPlan::commands_for(const Bindings& bindings) {
    if (!recording_.pool || bindings != recorded_bindings_) {
        if (recording_.pool) gpu_.wait_until_idle();
        SKIFF_ASSIGN(recording_, record(bindings, VK_NULL_HANDLE));
        recorded_bindings_ = bindings;
    }
    return recording_.commands;
}

Status RecordedPlan::push_addresses(Recording& recording, std::vector<VkDeviceAddress> addresses) const {
    if (std::ssize(addresses) > gpu_.capabilities().spirv.most_pushed_addresses) {
        const auto bytes = std::as_bytes(std::span(addresses));
        SKIFF_ASSIGN(auto table, allocate_buffer(gpu_, std::ssize(bytes), Place::upload));
        std::ranges::copy(bytes, table->mapped.begin());
        addresses = {table->address};
        recording.tables.push_back(std::move(table));
    }
    vk.CmdPushConstants(recording.commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                        addresses.size() * sizeof(VkDeviceAddress), addresses.data());
    return {};
}

Result<RecordedPlan::Recording> RecordedPlan::record(const Bindings& bindings, VkQueryPool timestamps) const {
    constexpr VkPipelineStageFlags compute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    Recording recording;
    SKIFF_ASSIGN(recording.pool, gpu_.create_command_pool());
    SKIFF_ASSIGN(recording.commands, allocate_commands(gpu_, recording.pool.get()));
    VkCommandBuffer commands = recording.commands;
    // The steps of a long prompt are queued without waiting for each other.
    SKIFF_TRY(begin_commands(commands, VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT));
    const auto steps = static_cast<uint32_t>(dispatches_.size());
    if (timestamps) vk.CmdResetQueryPool(commands, timestamps, 0, steps + 1);

    Hazards hazards;
    const auto mark_time = [&](uint32_t index) {
        if (!timestamps) return;
        vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, index);
        add_barrier(commands, compute, compute);
        hazards = {};
    };
    for (uint32_t step = 0; step < steps; step++) {
        mark_time(step);
        for (const Dispatch& dispatch : dispatches_[step]) {
            std::vector<VkDeviceAddress> addresses;
            std::vector<Touch> touches;
            for (size_t i = 0; i < dispatch.arguments.size(); i++) {
                const auto [place, bytes] =
                    locate(dispatch.arguments[i], schedule().steps[step], schedule().bounds, bindings);
                addresses.push_back(address_of(place));
                touches.push_back(Touch::of(place, bytes, dispatch.writes[i]));
            }
            if (hazards.needs_barrier(touches)) add_barrier(commands, compute, compute);
            vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, dispatch.pipeline);
            SKIFF_TRY(push_addresses(recording, std::move(addresses)));
            vk.CmdDispatch(commands, dispatch.workgroups[0], dispatch.workgroups[1], dispatch.workgroups[2]);
        }
    }
    mark_time(steps);
    SKIFF_TRY(end_commands(commands));
    return recording;
}

}  // namespace skiff::vulkan
