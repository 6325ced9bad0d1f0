#include "backends/webgpu/native/library.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/shared_library.h"
#include "base/strings.h"

namespace skiff::webgpu {

Functions wgpu;

namespace {

constexpr uint32_t wgpu_version = 27;  // its structures change between releases

std::vector<WGPUAdapter> native_adapters;

constexpr uint32_t amd = 0x1002, apple = 0x106b, intel = 0x8086, nvidia = 0x10de;

// wgpu-native does not pass on the range of sizes, within which a driver may choose for each kernel.
bool has_one_subgroup_size(const WGPUAdapterInfo& info) {
    return info.vendorID == nvidia || info.vendorID == apple || text_of(info.device).starts_with("Apple") ||
           info.adapterType == WGPUAdapterType_CPU;
}

int least_subgroup_size(const WGPUAdapterInfo& info) {
    return has_one_subgroup_size(info) || info.vendorID == amd ? 32 : info.vendorID == intel ? 8 : 4;
}

Adapter describe(WGPUAdapter native) {
    WGPUAdapterInfo info;
    info.nextInChain = nullptr;
    wgpu.AdapterGetInfo(native, &info);
    WGPULimits limits = {};
    wgpu.AdapterGetLimits(native, &limits);
    const bool is_software = info.adapterType == WGPUAdapterType_CPU;
    const bool is_vulkan = info.backendType == WGPUBackendType_Vulkan;
    const auto count = [](uint32_t limit) { return static_cast<int>(std::min(limit, 256u)); };
    Adapter adapter = {
        .name = text_of(info.device),
        .driver = is_vulkan ? fmt::format("Vulkan, {} {}", text_of(info.vendor), text_of(info.description))
                  : info.backendType == WGPUBackendType_Metal ? "Metal"
                                                              : "Direct3D 12",
        .kind = is_software                                       ? Adapter::software
                : info.adapterType == WGPUAdapterType_DiscreteGPU ? Adapter::discrete
                                                                  : Adapter::integrated,
        .least_subgroup_size = wgpu.AdapterHasFeature(native, subgroup_feature) ? least_subgroup_size(info) : 1,
        .largest_binding = static_cast<int64_t>(std::min(limits.maxStorageBufferBindingSize, limits.maxBufferSize)),
        .largest_uniform_binding = static_cast<int64_t>(std::min<uint64_t>(limits.maxUniformBufferBindingSize, 65536)),
        .storage_bindings = count(limits.maxStorageBuffersPerShaderStage),
        .uniform_bindings = count(limits.maxUniformBuffersPerShaderStage),
        .workgroup_memory_bytes = limits.maxComputeWorkgroupStorageSize,
        .largest_workgroup = std::min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
        .features = {.native = {.exact_division = is_software, .integer_dot = true},
                     .exact_subgroups = has_one_subgroup_size(info),
                     .stores_components = is_vulkan}};
    wgpu.AdapterInfoFreeMembers(info);
    return adapter;
}

Status open_library() {
    const auto library = SharedLibrary::open({SKIFF_WGPU_FOLDER "/libwgpu_native.so", "libwgpu_native.so",
                                              SKIFF_WGPU_FOLDER "/libwgpu_native.dylib", "libwgpu_native.dylib"});
    if (!library) return library.error().within("wgpu-native is missing");
#define SKIFF_BIND(name) SKIFF_TRY(library->bind(wgpu.name, "wgpu" #name));
    SKIFF_WGPU_FUNCTIONS(SKIFF_BIND)
#undef SKIFF_BIND
    if (const uint32_t version = wgpu.GetVersion() >> 24; version != wgpu_version)
        return fail("wgpu-native has version {}, and {} is needed", version, wgpu_version);
    return {};
}

Result<std::vector<Adapter>> find_adapters() {
    SKIFF_TRY(open_library());
    // wgpu asks for window systems too, and without a desktop session Mesa's layer for choosing a device then
    // complains.
    if (!environment("XDG_RUNTIME_DIR") && !environment("MESA_VK_DEVICE_SELECT")) setenv("NODEVICE_SELECT", "1", 0);
    // Not OpenGL, whose compute shaders have too many limits.
    WGPUInstanceExtras extras;
    std::fill_n(reinterpret_cast<std::byte*>(&extras), sizeof extras, std::byte{});
    extras.chain.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras);
    extras.backends = WGPUInstanceBackend_Primary;
    extras.flags = WGPUInstanceFlag_DiscardHalLabels;
    const WGPUInstanceDescriptor descriptor = {&extras.chain};
    static WGPUInstance instance = wgpu.CreateInstance(&descriptor);
    if (!instance) return fail("wgpu-native failed to start");

    native_adapters.resize(wgpu.InstanceEnumerateAdapters(instance, nullptr, nullptr));
    if (native_adapters.empty()) return fail("no driver could be loaded that has a device for Vulkan or Metal");
    wgpu.InstanceEnumerateAdapters(instance, nullptr, native_adapters.data());
    std::ranges::stable_sort(native_adapters, {}, [](WGPUAdapter native) { return describe(native).kind; });
    std::vector<Adapter> all(native_adapters.size());
    std::ranges::transform(native_adapters, all.begin(), describe);
    return all;
}

}  // namespace

const Result<std::vector<Adapter>>& adapters() {
    static const Result<std::vector<Adapter>> all = find_adapters();
    return all;
}

WGPUAdapter native_adapter(int index) { return native_adapters[index]; }

std::string text_of(WGPUStringView view) {
    if (!view.data) return {};
    std::istringstream words(view.length == WGPU_STRLEN ? std::string(view.data) : std::string(view.data, view.length));
    std::string text;
    for (std::string word; words >> word;) text += (text.empty() ? "" : " ") + word;
    return printable(text, 600);
}

}  // namespace skiff::webgpu
