#include "backends/vulkan/pipelines.h"

#include "base/log.h"

namespace skiff::vulkan {

Result<std::unique_ptr<Pipelines>> Pipelines::create(const Gpu& gpu) {
    const VkPushConstantRange addresses = {VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                           8 * static_cast<uint32_t>(gpu.capabilities().spirv.most_pushed_addresses)};
    const VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                             .pushConstantRangeCount = 1,
                                             .pPushConstantRanges = &addresses};
    SKIFF_ASSIGN(auto layout,
                 gpu.create(vk.CreatePipelineLayout, vk.DestroyPipelineLayout, info, "creating a pipeline layout"));
    return std::unique_ptr<Pipelines>(new Pipelines(gpu, std::move(layout)));
}

Result<VkPipeline> Pipelines::find(const kl::Program& program) {
    const VkPhysicalDeviceLimits& limits = gpu_.capabilities().properties.limits;
    SKIFF_TRY(check_fit(program, gpu_.name(), limits.maxComputeSharedMemorySize,
                        std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])));
    const std::vector<uint32_t> code = print_spirv(program, gpu_.capabilities().spirv);
    const std::string digest = fingerprint({reinterpret_cast<const char*>(code.data()), 4 * code.size()});
    return compiled_.find(digest, [&] { return compile(program, code, digest); });
}

// Each pipeline has a cache of its own, so processes never overwrite each other's, and a run reads only what it uses.
Result<Owned<VkPipeline>> Pipelines::compile(const kl::Program& program, std::span<const uint32_t> code,
                                             const std::string& digest) const {
    const Capabilities& capabilities = gpu_.capabilities();
    const VkPhysicalDeviceProperties& properties = capabilities.properties;
    const std::string doing = fmt::format("compiling kernel {}", program.name);
    std::string key = fmt::format("{} {} {} {} {} ", properties.vendorID, properties.deviceID, properties.driverVersion,
                                  program.target.subgroup_size, digest);
    key.append(std::begin(properties.pipelineCacheUUID), std::end(properties.pipelineCacheUUID));
    const std::string stored = disk_.find(key).value_or("");
    if (stored.empty()) log_message(LogLevel::debug, "{}", doing);
    SKIFF_ASSIGN(const auto cache, gpu_.create(vk.CreatePipelineCache, vk.DestroyPipelineCache,
                                               {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                                .initialDataSize = stored.size(),
                                                .pInitialData = stored.data()},
                                               doing));
    SKIFF_ASSIGN(const auto module, gpu_.create(vk.CreateShaderModule, vk.DestroyShaderModule,
                                                {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                                 .codeSize = code.size_bytes(),
                                                 .pCode = code.data()},
                                                doing));

    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfoEXT subgroups = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO_EXT,
        .requiredSubgroupSize = static_cast<uint32_t>(program.target.subgroup_size)};
    VkComputePipelineCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                  .module = module.get(),
                                                  .pName = "main"},
                                        .layout = layout()};
    if (capabilities.sets_subgroup_size) {
        info.stage.pNext = &subgroups;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT;
    }
    VkDevice device = gpu_.device();
    VkPipeline pipeline = VK_NULL_HANDLE;
    SKIFF_TRY(check(vk.CreateComputePipelines(device, cache.get(), 1, &info, nullptr, &pipeline), doing));

    if (size_t size = 0; stored.empty() && vk.GetPipelineCacheData(device, cache.get(), &size, nullptr) == VK_SUCCESS) {
        std::string data(size, '\0');
        if (vk.GetPipelineCacheData(device, cache.get(), &size, data.data()) == VK_SUCCESS)
            disk_.store(key, std::string_view(data).substr(0, size));
    }
    return Owned<VkPipeline>(pipeline, [device](VkPipeline own) { vk.DestroyPipeline(device, own, nullptr); });
}

}  // namespace skiff::vulkan
