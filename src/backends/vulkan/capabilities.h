// What a physical device offers, and which of it Skiff uses.
#pragma once

#include "backends/vulkan/loader.h"
#include "kernels/portable.h"
#include "kernels/print_spirv.h"

namespace skiff::vulkan {

struct Capabilities {
    VkPhysicalDeviceProperties properties;
    std::string driver;  // its name and version
    int64_t largest_allocation;
    uint32_t queue_family;
    uint32_t timestamp_bits;
    bool sets_subgroup_size;  // pipelines can ask for traits.subgroup_size, and for full subgroups
    bool sparse_buffers;
    bool memory_budget;
    bool portability_subset;
    GpuTraits traits;
    SpirvFeatures spirv;

    bool is_software() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }
};

// Fails with what the device lacks. SKIFF_VULKAN_WITHOUT names optional features to leave unused.
Result<Capabilities> capabilities_of(VkPhysicalDevice physical);

// With those features enabled, and one queue.
Result<VkDevice> create_device(VkPhysicalDevice physical, const Capabilities& capabilities);

}  // namespace skiff::vulkan
