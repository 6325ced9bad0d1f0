#include "kernels/portable_device.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "base/host.h"
#include "base/strings.h"
#include "base/thread_pool.h"
#include "kernels/program.h"

#ifdef __SANITIZE_ADDRESS__
// Drivers and their compilers keep memory to the end. Vulkan objects that we leak, the validation layers find.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" const char* __lsan_default_suppressions() {
    return "leak:libvulkan\nleak:libVkLayer\nleak:libOpenCL\nleak:libpocl\nleak:libhwloc\nleak:libLLVM\nleak:"
           "libclang\nleak:libwgpu\n";
}
extern "C" const char* __lsan_default_options() { return "print_suppressions=0"; }
// NOLINTEND(bugprone-reserved-identifier)
#endif

namespace skiff {

std::optional<Kernel> PortableDevice::select(const Node& node, const Bounds& bounds) const {
    if (!has_portable(node)) return std::nullopt;
    return Kernel{std::string(op_name(node.op)), portable_scratch_bytes(node, bounds, traits_)};
}

Result<std::unique_ptr<Plan>> PortableDevice::instantiate(Schedule schedule) {
    const Bounds bounds = schedule.bounds;
    return compile(std::move(schedule), [&](const Step& step) { return build_portable(step.node, bounds, traits_); });
}

Result<double> PortableDevice::time_reading(int64_t largest_allocation, bool is_software) {
    constexpr int64_t mebibyte = 1 << 20, repeats = 8;
    const int64_t most = std::min(free_memory(), largest_allocation) / 2;
    const int64_t bytes = std::clamp<int64_t>(most / mebibyte, 1, is_software ? 64 : 2048) * mebibyte;
    SKIFF_ASSIGN(const auto data, allocate(bytes));
    SKIFF_ASSIGN(const auto result, allocate(tensor_alignment));
    // The kernel is no op's, so the node gives only its operands.
    const Step step = {.node = {.inputs = {{0, {Format::f32, {bytes / 4}}}}, .outputs = {{1, {Format::f32, {1}}}}},
                       .inputs = {{Location::input}},
                       .outputs = {{Location::output}}};
    SKIFF_ASSIGN(const auto plan,
                 compile({.steps = {step}}, [&](const Step&) { return build_read_test(bytes, traits_); }));
    const Bindings bindings = {{{data.get()}}, {{result.get()}}};
    SKIFF_ASSIGN(const auto stream, create_stream());
    SKIFF_TRY(stream->fill({data.get()}, std::byte{0x9e}, bytes));
    SKIFF_TRY(stream->launch(*plan, bindings));
    SKIFF_TRY(stream->finish());
    const auto start = std::chrono::steady_clock::now();
    for (int64_t pass = 0; pass < repeats; pass++) SKIFF_TRY(stream->launch(*plan, bindings));
    SKIFF_TRY(stream->finish());
    return bytes * repeats / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

GpuTraits with_options(GpuTraits traits, const DeviceOptions& options) {
    traits.reference_attention = options.reference_attention;
    traits.plain_weights = options.reference_kernels;
    return traits;
}

bool may_have_gpu() {
#ifdef __linux__
    constexpr std::array files = {"/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/kgsl-3d0", "/dev/mali0"};
    return std::ranges::any_of(files, [](const char* file) { return access(file, F_OK) == 0; });
#else
    return true;
#endif
}

Status check_fit(const kl::Program& program, std::string_view device, int64_t workgroup_memory_bytes,
                 int64_t largest_workgroup) {
    if (const int64_t bytes = program.workgroup_memory_bytes(); bytes > workgroup_memory_bytes)
        return fail("kernel {} needs {} bytes of workgroup memory, and {} has {}", program.name, bytes, device,
                    workgroup_memory_bytes);
    if (program.workgroup_size > largest_workgroup)
        return fail("kernel {} needs workgroups of {}, and {} allows {}", program.name, program.workgroup_size, device,
                    largest_workgroup);
    return {};
}

Status for_each_launch(const Schedule& schedule, const KernelOf& kernel_of,
                       const std::function<Status(size_t, PortableLaunch)>& visit) {
    const std::vector<Step>& steps = schedule.steps;
    SKIFF_ASSIGN(const auto threads, ThreadPool::create(std::clamp<int>(std::ssize(steps), 1, usable_cores())));
    std::vector<Status> outcomes(steps.size());
    threads->for_each(std::ssize(steps), [&](int64_t step, int /*thread*/) {
        Result<PortableKernel> kernel = kernel_of(steps[step]);
        if (!kernel) {
            outcomes[step] = kernel.error();
            return;
        }
        for (PortableLaunch& launch : kernel->launches)
            if (outcomes[step]) outcomes[step] = visit(step, std::move(launch));
    });
    for (const Status& outcome : outcomes) SKIFF_TRY(outcome);
    return {};
}

Result<std::set<std::string>> unwanted_features(const char* variable, std::initializer_list<std::string_view> known) {
    const std::string list = to_lower_ascii(environment(variable).value_or(""));
    std::set<std::string> names;
    for (const std::string_view name : split(list, ',')) {
        if (name.empty()) continue;
        if (std::ranges::count(known, name) == 0)
            return fail("{} has '{}': choose from {}", variable, printable(name), fmt::join(known, ", "));
        names.emplace(name);
    }
    return names;
}

}  // namespace skiff
