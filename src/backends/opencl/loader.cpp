#include "backends/opencl/loader.h"

#include <algorithm>

#include "base/shared_library.h"
#include "base/strings.h"
#include "kernels/portable_device.h"

namespace skiff::opencl {

Functions cl;

namespace {

std::string describe(cl_int result) {
    switch (result) {
        case CL_OUT_OF_HOST_MEMORY: return "the host ran out of memory";
        case CL_MEM_OBJECT_ALLOCATION_FAILURE: return "the device ran out of memory";
        case CL_OUT_OF_RESOURCES: return "the device ran out of resources, or was lost";
        case CL_DEVICE_NOT_AVAILABLE: return "the device was not available";
        case CL_INVALID_COMMAND_QUEUE: return "the device was lost (a reset, a hang or a fault in its driver)";
        case CL_BUILD_PROGRAM_FAILURE: return "the driver's compiler failed";
        default: return fmt::format("OpenCL gave error {}", result);
    }
}

template <class Item, class Function, class... Arguments>
std::vector<Item> list_of(Function function, Arguments... arguments) {
    cl_uint count = 0;
    if (function(arguments..., 0, nullptr, &count) != CL_SUCCESS) return {};
    std::vector<Item> items(count);
    if (function(arguments..., count, items.data(), nullptr) != CL_SUCCESS) return {};
    return items;
}

// Zero if the device does not say.
template <class Value>
Value value_of(cl_device_id device, cl_device_info name) {
    Value value = {};
    cl.GetDeviceInfo(device, name, sizeof value, &value, nullptr);
    return value;
}

Result<std::vector<cl_device_id>> find_devices() {
    const auto library = SharedLibrary::open({"libOpenCL.so.1", "libOpenCL.so"});
    if (!library) return library.error().within("the OpenCL loader is missing");
#define SKIFF_BIND(name) SKIFF_TRY(library->bind(cl.name, "cl" #name));
    SKIFF_OPENCL_FUNCTIONS(SKIFF_BIND)
#undef SKIFF_BIND
    const auto platforms = list_of<cl_platform_id>(cl.GetPlatformIDs);
    if (platforms.empty()) return fail("no OpenCL driver could be loaded");
    std::vector<cl_device_id> devices;
    for (cl_platform_id platform : platforms)
        for (cl_device_id device : list_of<cl_device_id>(cl.GetDeviceIDs, platform, CL_DEVICE_TYPE_ALL))
            devices.push_back(device);
    if (devices.empty()) return fail("the OpenCL drivers find no device");
    std::ranges::stable_sort(devices, {}, [](cl_device_id device) {
        return std::pair(is_software(device), value_of<cl_bool>(device, CL_DEVICE_HOST_UNIFIED_MEMORY));
    });
    return devices;
}

void choose_subgroups(Capabilities& found) {
    constexpr cl_device_info intel_subgroup_sizes = 0x4108, nvidia_major_version = 0x4000;
    const std::string extensions = text_of(cl.GetDeviceInfo, found.device, CL_DEVICE_EXTENSIONS) + " ";
    const auto has = [&](const std::string& name) { return extensions.find(name + " ") != std::string::npos; };
    if (has("cl_nv_device_attribute_query") && value_of<cl_uint>(found.device, nvidia_major_version) >= 7) {
        found.features.vendor = OpenClFeatures::nvidia;
        found.traits.subgroup_size = 32;
    } else if (has("cl_intel_subgroups") && has("cl_intel_required_subgroup_size")) {
        // All of Intel's GPUs have it, and wider ones leave an invocation few registers.
        constexpr size_t size = 16;
        if (std::ranges::count(value_of<std::array<size_t, 16>>(found.device, intel_subgroup_sizes), size) == 0) return;
        found.features.vendor = OpenClFeatures::intel;
        found.traits.subgroup_size = size;
    }
}

}  // namespace

const Result<std::vector<cl_device_id>>& all_devices() {
    static const Result<std::vector<cl_device_id>> devices = find_devices();
    return devices;
}

Status check(cl_int result, std::string_view doing) {
    if (result == CL_SUCCESS) return {};
    return fail("{} while {}", describe(result), doing);
}

bool is_software(cl_device_id device) { return value_of<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU; }

Result<Capabilities> capabilities_of(cl_device_id device) {
    SKIFF_ASSIGN(const auto without, unwanted_features("SKIFF_OPENCL_WITHOUT", {"subgroups"}));
    const auto text = [&](cl_device_info name) { return text_of(cl.GetDeviceInfo, device, name); };
    const auto bytes = [&](cl_device_info name) { return static_cast<int64_t>(value_of<cl_ulong>(device, name)); };
    Capabilities found = {
        .device = device,
        .name = text(CL_DEVICE_NAME),
        .driver = text(CL_DRIVER_VERSION),
        .memory_bytes = bytes(CL_DEVICE_GLOBAL_MEM_SIZE),
        .largest_allocation = bytes(CL_DEVICE_MAX_MEM_ALLOC_SIZE),
        .largest_workgroup = static_cast<int64_t>(value_of<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE)),
        .traits = {.subgroup_size = 1,
                   .compute_units = static_cast<int>(value_of<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
                   .workgroup_memory_bytes = bytes(CL_DEVICE_LOCAL_MEM_SIZE),
                   .matrix_tiles = false}};
    if (const std::string version = text(CL_DEVICE_VERSION); version < "OpenCL 1.2")
        return fail("{} has {}, and 1.2 is needed", found.name, version);
    if (!value_of<cl_bool>(device, CL_DEVICE_COMPILER_AVAILABLE)) return fail("{} has no compiler", found.name);
    if (!value_of<cl_bool>(device, CL_DEVICE_ENDIAN_LITTLE)) return fail("{} is big-endian", found.name);
    found.features.exact_division =
        value_of<cl_device_fp_config>(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    found.build_options = found.features.exact_division ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
    // Optimizing, PoCL 3.1 runs the wrong invocations of branches that hold barriers.
    if (to_lower_ascii(text(CL_DEVICE_VERSION)).find("pocl") != std::string::npos)
        found.build_options += " -cl-opt-disable";
    if (!without.contains("subgroups")) choose_subgroups(found);
    return found;
}

}  // namespace skiff::opencl
