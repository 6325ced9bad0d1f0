#include "backends/vulkan/capabilities.h"

#include <algorithm>

#include "kernels/portable_device.h"

namespace skiff::vulkan {
namespace {

constexpr const char* matrix_extension = "VK_KHR_cooperative_matrix";
constexpr const char* portability_extension = "VK_KHR_portability_subset";

template <class Head, class Link>
void chain(Head& head, Link& link) {
    link.pNext = const_cast<void*>(head.pNext);
    head.pNext = &link;
}

// The structures of features, for asking and for enabling. Those of extensions are chained by the user.
struct Features {
    VkPhysicalDeviceFeatures2 core = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
    VkPhysicalDeviceVulkan11Features v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
    VkPhysicalDeviceVulkan12Features v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceSubgroupSizeControlFeaturesEXT sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES_EXT};
    VkPhysicalDeviceShaderIntegerDotProductFeaturesKHR dot = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES_KHR};
    MatrixFeatures matrices;

    Features() {
        chain(core, v11);
        chain(core, v12);
    }
    Features(const Features&) = delete;
};

struct Properties {
    VkPhysicalDeviceProperties2 core = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    VkPhysicalDeviceVulkan11Properties v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
    // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the driver fills it in
    VkPhysicalDeviceVulkan12Properties v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
    VkPhysicalDeviceSubgroupSizeControlPropertiesEXT sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES_EXT};
    VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
    VkPhysicalDeviceShaderCoreProperties2AMD amd = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
};

void ask(VkPhysicalDevice physical, const std::vector<VkExtensionProperties>& extensions, Features& features,
         Properties& properties) {
    chain(properties.core, properties.v11);
    chain(properties.core, properties.v12);
    if (has_extension(extensions, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) {
        chain(features.core, features.sizes);
        chain(properties.core, properties.sizes);
    }
    if (has_extension(extensions, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) chain(features.core, features.dot);
    if (has_extension(extensions, matrix_extension)) chain(features.core, features.matrices);
    if (has_extension(extensions, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(properties.core, properties.nvidia);
    if (has_extension(extensions, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME))
        chain(properties.core, properties.amd);
    vk.GetPhysicalDeviceFeatures2(physical, &features.core);
    vk.GetPhysicalDeviceProperties2(physical, &properties.core);
}

bool sets_subgroup_size(const Features& features, const Properties& properties) {
    return features.sizes.subgroupSizeControl && features.sizes.computeFullSubgroups &&
           (properties.sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT);
}

// One, which needs no subgroup instructions, unless the size is certain.
int subgroup_size_of(const Features& features, const Properties& properties) {
    constexpr VkSubgroupFeatureFlags needed = VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if ((properties.v11.subgroupSupportedOperations & needed) != needed ||
        !(properties.v11.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT))
        return 1;
    const uint32_t least = properties.sizes.minSubgroupSize, most = properties.sizes.maxSubgroupSize;
    uint32_t size = least == most && least > 0 ? least : 1;
    if (sets_subgroup_size(features, properties)) size = std::clamp(32u, least, most);
    return size <= 64 ? static_cast<int>(size) : 1;
}

// The largest that a tile can be made of. Pieces start at multiples of 16 bytes.
std::array<int, 3> matrix_shape_of(VkPhysicalDevice physical) {
    std::array<int, 3> best = {};
    const auto fits = [](uint32_t size) { return size == 8 || size == kl::tile_size; };
    for (const MatrixKind& kind : list_of<MatrixKind>(vk.matrix_kinds, physical)) {
        if (kind.left == MatrixKind::f16 && kind.right == MatrixKind::f16 && kind.addend == MatrixKind::f32 &&
            kind.result == MatrixKind::f32 && kind.scope == MatrixKind::subgroup_scope && !kind.saturates &&
            fits(kind.m) && fits(kind.n) && fits(kind.k))
            best = std::max(best, {int(kind.m), int(kind.n), int(kind.k)});
    }
    return best;
}

// Only two vendors tell. It sizes grids, so a guess costs some speed at most.
int compute_units_of(const Properties& properties) {
    if (const uint32_t told = std::max(properties.nvidia.shaderSMCount, properties.amd.activeComputeUnitCount))
        return static_cast<int>(told);
    const VkPhysicalDeviceType type = properties.core.properties.deviceType;
    return type == VK_PHYSICAL_DEVICE_TYPE_CPU ? 2 : type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 32 : 12;
}

// A queue without graphics shares less with the desktop.
Status choose_queue(VkPhysicalDevice physical, Capabilities& capabilities) {
    const auto families = list_of<VkQueueFamilyProperties>(vk.GetPhysicalDeviceQueueFamilyProperties, physical);
    const auto best = std::ranges::max_element(families, {}, [](const VkQueueFamilyProperties& family) {
        const VkQueueFlags flags = family.queueFlags;
        return std::tuple(flags & VK_QUEUE_COMPUTE_BIT, flags & VK_QUEUE_SPARSE_BINDING_BIT,
                          !(flags & VK_QUEUE_GRAPHICS_BIT));
    });
    if (best == families.end() || !(best->queueFlags & VK_QUEUE_COMPUTE_BIT))
        return fail("{} has no compute queue", capabilities.properties.deviceName);
    capabilities.queue_family = best - families.begin();
    capabilities.timestamp_bits = best->timestampValidBits;
    capabilities.sparse_buffers = capabilities.sparse_buffers && (best->queueFlags & VK_QUEUE_SPARSE_BINDING_BIT);
    return {};
}

}  // namespace

Result<Capabilities> capabilities_of(VkPhysicalDevice physical) {
    SKIFF_ASSIGN(const auto without,
                 unwanted_features("SKIFF_VULKAN_WITHOUT", {"matrices", "dot", "f16", "subgroups", "sparse"}));
    Capabilities found = {};
    vk.GetPhysicalDeviceProperties(physical, &found.properties);
    const std::string_view name = found.properties.deviceName;
    const VkPhysicalDeviceLimits& limits = found.properties.limits;
    if (const uint32_t version = found.properties.apiVersion; version < VK_API_VERSION_1_2)
        return fail("{} has Vulkan 1.{}, and 1.2 is needed", name, VK_API_VERSION_MINOR(version));

    const auto extensions = list_of<VkExtensionProperties>(vk.EnumerateDeviceExtensionProperties, physical, nullptr);
    Features features;
    Properties properties;
    ask(physical, extensions, features, properties);
    const VkPhysicalDeviceFeatures& core = features.core.features;
    if (!features.v12.bufferDeviceAddress) return fail("{} lacks buffer device addresses", name);
    if (!core.shaderInt64) return fail("{} lacks 64-bit integers", name);

    found.driver = fmt::format("{} {}", properties.v12.driverName, properties.v12.driverInfo);
    found.largest_allocation = std::min<uint64_t>(properties.v11.maxMemoryAllocationSize, uint64_t{1} << 60);
    found.sparse_buffers = !without.contains("sparse") && core.sparseBinding && core.sparseResidencyBuffer;
    found.memory_budget = has_extension(extensions, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    found.portability_subset = has_extension(extensions, portability_extension);
    SKIFF_TRY(choose_queue(physical, found));

    const int subgroup_size = without.contains("subgroups") ? 1 : subgroup_size_of(features, properties);
    found.sets_subgroup_size = subgroup_size > 1 && sets_subgroup_size(features, properties);
    const bool f16 = !without.contains("f16") && features.v12.shaderFloat16;
    found.spirv = {.native = {.exact_division = found.is_software(),
                              .nearest_f16 = f16 && properties.v12.shaderRoundingModeRTEFloat16 &&
                                             properties.v12.shaderDenormPreserveFloat16,
                              .integer_dot = !without.contains("dot") && features.dot.shaderIntegerDotProduct},
                   .half_stores = !without.contains("f16") && features.v11.storageBuffer16BitAccess,
                   .keeps_specials = properties.v12.shaderSignedZeroInfNanPreserveFloat32 != VK_FALSE,
                   .most_pushed_addresses = static_cast<int>(std::min(limits.maxPushConstantsSize, 256u) / 8)};
    if (!without.contains("matrices") && f16 && features.matrices.offered && features.v12.vulkanMemoryModel &&
        vk.matrix_kinds && found.sets_subgroup_size)
        found.spirv.matrix_shape = matrix_shape_of(physical);
    found.traits = {.subgroup_size = subgroup_size,
                    .compute_units = compute_units_of(properties),
                    .workgroup_memory_bytes = limits.maxComputeSharedMemorySize,
                    .matrix_tiles = found.spirv.matrix_shape[0] > 0};
    return found;
}

Result<VkDevice> create_device(VkPhysicalDevice physical, const Capabilities& capabilities) {
    const SpirvFeatures& spirv = capabilities.spirv;
    Features features;
    std::vector<const char*> extensions;
    const auto enable = [&](const char* extension, auto& structure) {
        extensions.push_back(extension);
        chain(features.core, structure);
    };
    features.core.features.shaderInt64 = features.v12.bufferDeviceAddress = VK_TRUE;
    features.core.features.sparseBinding = features.core.features.sparseResidencyBuffer = capabilities.sparse_buffers;
    features.v11.storageBuffer16BitAccess = spirv.half_stores;
    features.v12.shaderFloat16 = spirv.native.nearest_f16 || capabilities.traits.matrix_tiles;
    if (capabilities.sets_subgroup_size) {
        features.sizes.subgroupSizeControl = features.sizes.computeFullSubgroups = VK_TRUE;
        enable(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME, features.sizes);
    }
    if (spirv.native.integer_dot) {
        features.dot.shaderIntegerDotProduct = VK_TRUE;
        enable(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME, features.dot);
    }
    if (capabilities.traits.matrix_tiles) {
        features.matrices.offered = features.v12.vulkanMemoryModel = VK_TRUE;
        enable(matrix_extension, features.matrices);
    }
    if (capabilities.memory_budget) extensions.push_back(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    if (capabilities.portability_subset) extensions.push_back(portability_extension);

    constexpr float priority = 1;
    const VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                           .queueFamilyIndex = capabilities.queue_family,
                                           .queueCount = 1,
                                           .pQueuePriorities = &priority};
    const VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     .pNext = &features.core,
                                     .queueCreateInfoCount = 1,
                                     .pQueueCreateInfos = &queue,
                                     .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                     .ppEnabledExtensionNames = extensions.data()};
    VkDevice device = VK_NULL_HANDLE;
    SKIFF_TRY(check(vk.CreateDevice(physical, &info, nullptr, &device),
                    fmt::format("opening {}", capabilities.properties.deviceName)));
    return device;
}

}  // namespace skiff::vulkan
