// Back ends register here, so that nothing above names one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/device.h"

namespace skiff {

constexpr std::string_view cpu_backend_name = "cpu";

struct DeviceOptions {
    int threads = 0;  // for work on the CPU; 0 picks by the cores that the process may use
    // The plain attention kernel on plain pages, for comparing. SKIFF_ATTENTION=reference sets it too.
    bool reference_attention = false;
    // No tuned kernels and no layouts at all. SKIFF_KERNELS=reference sets it too.
    bool reference_kernels = false;
    // A token's results are the same to the bit, whatever else is in its step or in the steps before it.
    bool deterministic = false;
};

struct Backend {
    std::string_view name;
    // The default device is the first that opens, from the highest priority down. Below zero: only when named.
    int priority;
    // Fails with the reason when the back end has no usable device.
    Result<int> (*count_devices)();
    Result<std::unique_ptr<Device>> (*open)(int index, const DeviceOptions& options);
    // Whether a device only imitates a GPU. It may be asked of device 0 before counting, and should be quick.
    bool (*is_software)(int index) = nullptr;
    bool can_be_deterministic = false;

    bool only_when_named(int index) const { return priority < 0 || (is_software && is_software(index)); }
};

void register_backend(const Backend& backend);
const std::vector<Backend>& backends();  // by falling priority

// The names of a back end's devices, less those that are used only when named.
std::vector<std::string> default_devices(std::string_view backend);

// `name` is a back end's, in any letter case, with an optional index: "cpu", "cuda", "CUDA1". Empty picks the default.
Result<std::unique_ptr<Device>> open_device(std::string_view name, DeviceOptions options = {});

}  // namespace skiff
