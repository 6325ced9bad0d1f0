#pragma once

#include <map>

#include "backends/vulkan/gpu.h"
#include "kernels/disk_cache.h"

namespace skiff::vulkan {

// Compiles each distinct program once, and keeps the driver's work on disk. Any thread may call it.
class Pipelines {
public:
    static Result<std::unique_ptr<Pipelines>> create(const Gpu& gpu);

    VkPipelineLayout layout() const { return layout_.get(); }  // of all: push constants and nothing else
    Result<VkPipeline> find(const kl::Program& program);

private:
    struct Entry {
        std::mutex compiling;
        Owned<VkPipeline> pipeline;
    };

    Pipelines(const Gpu& gpu, Owned<VkPipelineLayout> layout) : gpu_(gpu), layout_(std::move(layout)) {}
    Status check_limits(const kl::Program& program) const;
    Result<Owned<VkPipeline>> compile(const kl::Program& program, std::span<const uint32_t> code,
                                      const std::string& digest) const;

    const Gpu& gpu_;
    Owned<VkPipelineLayout> layout_;
    DiskCache disk_{"vulkan"};
    std::mutex mutex_;
    std::map<std::string, Entry> entries_;  // by the code's fingerprint
};

}  // namespace skiff::vulkan
