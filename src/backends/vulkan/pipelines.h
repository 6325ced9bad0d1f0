#pragma once

#include "backends/vulkan/gpu.h"
#include "kernels/disk_cache.h"
#include "kernels/portable_device.h"

namespace skiff::vulkan {

// Compiles each distinct program once, and keeps the driver's work on disk. Any thread may call it.
class Pipelines {
public:
    static Result<std::unique_ptr<Pipelines>> create(const Gpu& gpu);

    VkPipelineLayout layout() const { return layout_.get(); }  // of all: push constants and nothing else
    Result<VkPipeline> find(const kl::Program& program);

private:
    Pipelines(const Gpu& gpu, Owned<VkPipelineLayout> layout) : gpu_(gpu), layout_(std::move(layout)) {}
    Result<Owned<VkPipeline>> compile(const kl::Program& program, std::span<const uint32_t> code,
                                      const std::string& digest) const;

    const Gpu& gpu_;
    Owned<VkPipelineLayout> layout_;
    DiskCache disk_{"vulkan"};
    CompiledOnce<Owned<VkPipeline>> compiled_;
};

}  // namespace skiff::vulkan
