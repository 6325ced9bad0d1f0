#include "backends/vulkan/loader.h"

#include <algorithm>
#include <array>

#include "base/shared_library.h"
#include "base/strings.h"

namespace skiff::vulkan {

Functions vk;

namespace {

// It lasts as long as the process, as the drivers do.
VkInstance instance = VK_NULL_HANDLE;
// Why the loader passed over a driver. It says so only to a messenger.
std::string first_complaint;

std::string describe(VkResult result) {
    switch (result) {
        case VK_ERROR_OUT_OF_HOST_MEMORY: return "the host ran out of memory";
        case VK_ERROR_OUT_OF_DEVICE_MEMORY: return "the device ran out of memory";
        case VK_ERROR_DEVICE_LOST: return "the device was lost (a reset, a hang or a fault in its driver)";
        case VK_ERROR_INITIALIZATION_FAILED: return "the driver failed to start";
        case VK_ERROR_INCOMPATIBLE_DRIVER: return "no driver could be loaded";
        case VK_ERROR_LAYER_NOT_PRESENT: return "a layer that the environment names is missing";
        case VK_ERROR_TOO_MANY_OBJECTS: return "the driver's limit on objects was reached";
        default: return fmt::format("Vulkan gave error {}", static_cast<int>(result));
    }
}

VkBool32 keep_complaint(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/, VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                        const VkDebugUtilsMessengerCallbackDataEXT* data, void* /*context*/) {
    if (first_complaint.empty() && data->pMessage) first_complaint = printable(data->pMessage, 300);
    return VK_FALSE;
}

Error with_complaint(const Error& error) {
    return first_complaint.empty() ? error : fail("{}: {}", error.message, first_complaint);
}

template <class Function>
Status bind(PFN_vkGetInstanceProcAddr find, Function& function, const char* name) {
    function = reinterpret_cast<Function>(find(instance, name));
    if (!function) return fail("the Vulkan loader is too old: it lacks {}", name);
    return {};
}

Status create_instance(PFN_vkGetInstanceProcAddr find) {
    PFN_vkCreateInstance create = nullptr;
    PFN_vkEnumerateInstanceExtensionProperties list_extensions = nullptr;
    SKIFF_TRY(bind(find, create, "vkCreateInstance"));
    SKIFF_TRY(bind(find, list_extensions, "vkEnumerateInstanceExtensionProperties"));
    const auto offered = list_of<VkExtensionProperties>(list_extensions, nullptr);

    const VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Skiff", .apiVersion = VK_API_VERSION_1_2};
    const VkDebugUtilsMessengerCreateInfoEXT messenger = {
        .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
        .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT,
        .pfnUserCallback = keep_complaint};
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    std::vector<const char*> extensions;
    if (has_extension(offered, VK_EXT_DEBUG_UTILS_EXTENSION_NAME)) {
        extensions.push_back(VK_EXT_DEBUG_UTILS_EXTENSION_NAME);
        info.pNext = &messenger;
    }
    // Without this the loader hides drivers that are built on another API, such as MoltenVK.
    if (constexpr const char* portability = "VK_KHR_portability_enumeration"; has_extension(offered, portability)) {
        constexpr VkInstanceCreateFlags enumerate_portability = 1;
        extensions.push_back(portability);
        info.flags = enumerate_portability;
    }
    info.enabledExtensionCount = extensions.size();
    info.ppEnabledExtensionNames = extensions.data();
    if (const Status created = check(create(&info, nullptr, &instance), "starting Vulkan"); !created)
        return with_complaint(created.error());
    return {};
}

int rank_of(VkPhysicalDevice device) {
    VkPhysicalDeviceProperties properties;
    vk.GetPhysicalDeviceProperties(device, &properties);
    constexpr std::array order = {VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
                                  VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER};
    return static_cast<int>(std::ranges::find(order, properties.deviceType) - order.begin());
}

Result<std::vector<VkPhysicalDevice>> find_devices() {
    const auto library = SharedLibrary::open({"libvulkan.so.1", "libvulkan.1.dylib", "libMoltenVK.dylib"});
    if (!library) return library.error().within("the Vulkan loader is missing");
    PFN_vkGetInstanceProcAddr find = nullptr;
    SKIFF_TRY(library->bind(find, "vkGetInstanceProcAddr"));
    SKIFF_TRY(create_instance(find));
#define SKIFF_BIND(name) SKIFF_TRY(bind(find, vk.name, "vk" #name));
    SKIFF_VULKAN_FUNCTIONS(SKIFF_BIND)
#undef SKIFF_BIND
    vk.matrix_kinds = reinterpret_cast<decltype(vk.matrix_kinds)>(
        find(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));

    auto devices = list_of<VkPhysicalDevice>(vk.EnumeratePhysicalDevices, instance);
    if (devices.empty()) return with_complaint(fail("the Vulkan drivers find no device"));
    std::ranges::stable_sort(devices, {}, rank_of);
    return devices;
}

}  // namespace

const Result<std::vector<VkPhysicalDevice>>& physical_devices() {
    static const Result<std::vector<VkPhysicalDevice>> devices = find_devices();
    return devices;
}

Status check(VkResult result, std::string_view doing) {
    if (result >= VK_SUCCESS) return {};
    return fail("{} while {}", describe(result), doing);
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
    return std::ranges::any_of(extensions, [&](const auto& extension) { return extension.extensionName == name; });
}

}  // namespace skiff::vulkan
