#include "device/registry.h"

#include <algorithm>
#include <charconv>

#include "base/log.h"
#include "base/strings.h"
#include "device/tuning.h"

namespace skiff {
namespace {

std::vector<Backend>& registered() {
    static std::vector<Backend> list;
    return list;
}

Result<bool> asks_for_reference(const char* variable) {
    const auto value = environment(variable);
    if (value && to_lower_ascii(*value) != "reference")
        return fail("{} is '{}': the only value is 'reference'", variable, *value);
    return value.has_value();
}

// The defaults give the same results, so a damaged file stops nothing.
void use_stored_tuning(Device& device) {
    auto* const tunable = dynamic_cast<Tunable*>(&device);
    if (!tunable) return;
    if (const Result<Tuning> tuning = load_tuning(device))
        tunable->set_tuning(*tuning);
    else
        log_message(LogLevel::warning, "using default sizes until 'skiff tune' is run again: {}",
                    tuning.error().message);
}

Result<std::unique_ptr<Device>> open_named(const Backend& backend, int index, const DeviceOptions& options) {
    if (options.deterministic && !backend.can_be_deterministic)
        return fail("--deterministic: the results of {} depend on the size of a batch: use CUDA or -dev cpu",
                    backend.name);
    auto device = backend.open(index, options);
    if (!device) return device;
    (*device)->set_backend(backend.name);
    if (!options.reference_attention) use_stored_tuning(**device);
    return device;
}

Result<std::unique_ptr<Device>> open_default(const DeviceOptions& options) {
    for (const Backend& backend : backends()) {
        if (backend.only_when_named(0)) continue;
        if (const Result<int> count = backend.count_devices(); !count) {
            log_message(LogLevel::debug, "skipping {}: {}", backend.name, count.error().message);
            continue;
        }
        auto device = open_named(backend, 0, options);
        // A device that is there but does not open costs the user speed, so it is never passed over in silence.
        if (device || backend.priority == 0 || options.deterministic) return device;
        log_message(LogLevel::warning, "not using {}: {}", backend.name, device.error().message);
    }
    return fail("no device is available");
}

}  // namespace

void register_backend(const Backend& backend) {
    if (std::ranges::count(registered(), backend.name, &Backend::name) > 0) return;
    registered().insert(std::ranges::upper_bound(registered(), backend.priority, std::greater(), &Backend::priority),
                        backend);
}

const std::vector<Backend>& backends() { return registered(); }

std::vector<std::string> default_devices(std::string_view backend) {
    const auto found = std::ranges::find(backends(), backend, &Backend::name);
    const Result<int> count = found == backends().end() ? Result<int>(0) : found->count_devices();
    std::vector<std::string> names;
    for (int index = 0; count && index < *count; index++)
        if (!found->only_when_named(index)) names.push_back(fmt::format("{}{}", backend, index));
    return names;
}

Result<std::unique_ptr<Device>> open_device(std::string_view name, DeviceOptions options) {
    SKIFF_ASSIGN(const bool reference_kernels, asks_for_reference("SKIFF_KERNELS"));
    SKIFF_ASSIGN(const bool reference_attention, asks_for_reference("SKIFF_ATTENTION"));
    options.reference_kernels |= reference_kernels;
    options.reference_attention |= reference_attention || options.reference_kernels;
    if (name.empty()) return open_default(options);

    const size_t digits = name.find_last_not_of("0123456789") + 1;
    const auto backend = std::ranges::find(backends(), to_lower_ascii(name.substr(0, digits)), &Backend::name);
    int index = 0;
    const bool bad_index = digits < name.size() &&
                           std::from_chars(name.data() + digits, name.data() + name.size(), index).ec != std::errc();
    if (backend == backends().end() || bad_index) {
        std::string names;
        for (const Backend& known : backends()) names += (names.empty() ? "" : ", ") + std::string(known.name);
        return fail("unknown device '{}': choose from {}", name, names);
    }
    const Result<int> count = backend->count_devices();
    if (!count) return count.error().within(fmt::format("cannot use {}", name));
    if (index >= *count) return fail("there is no {}: {} has {} device(s)", name, backend->name, *count);
    auto device = open_named(*backend, index, options);
    if (!device) return device.error().within(fmt::format("cannot use {}", name));
    return device;
}

}  // namespace skiff
