// Intel's devices through SYCL: the portable kernels as OpenCL C, run by a plug-in.
#include <algorithm>
#include <atomic>
#include <filesystem>

#include "backends/sycl/stream.h"
#include "base/host.h"
#include "base/log.h"
#include "base/numeric.h"
#include "base/shared_library.h"
#include "base/strings.h"
#include "kernels/disk_cache.h"
#include "kernels/print_opencl.h"

namespace skiff {
namespace sycl {
namespace {

using sycl_plugin::Context;
using sycl_plugin::DeviceInfo;

Result<sycl_plugin::Plugin*> open_plugin() {
    constexpr const char* name = "libskiff_sycl.so";
    std::error_code unknown;
    const std::filesystem::path beside = std::filesystem::read_symlink("/proc/self/exe", unknown).parent_path() / name;
    const bool is_beside = std::filesystem::exists(beside, unknown);
    // The plug-in would bring DPC++'s OpenCL loader, which does not see the system's drivers and would hide its loader.
    static_cast<void>(SharedLibrary::open({"libOpenCL.so.1"}));
    const auto library = SharedLibrary::open({is_beside ? beside.string() : name});
    if (!library)
        return library.error().within(is_beside ? "the SYCL plug-in does not load"
                                                : "no SYCL plug-in (build it with ./dev build --all)");
    decltype(&skiff_sycl_plugin) entry = nullptr;
    SKIFF_TRY(library->bind(entry, "skiff_sycl_plugin"));
    if (sycl_plugin::Plugin* plugin = entry(sycl_plugin::interface_version)) return plugin;
    return fail("{} is from another version of Skiff", name);
}

const Result<sycl_plugin::Plugin*>& plugin() {
    static const Result<sycl_plugin::Plugin*> opened = open_plugin();
    return opened;
}

class OwnedBuffer : public GpuBuffer {
public:
    OwnedBuffer(Context& context, std::byte* memory, std::atomic<int64_t>& total, int64_t bytes)
        : context_(context), total_(total), bytes_(bytes) {
        address = memory;
        total_ += bytes_;
    }
    ~OwnedBuffer() override {
        context_.release(address);
        total_ -= bytes_;
    }

private:
    Context& context_;
    std::atomic<int64_t>& total_;
    int64_t bytes_;
};

class SyclDevice : public PortableDevice {
public:
    SyclDevice(const GpuTraits& traits, const DeviceInfo& info, std::unique_ptr<Context> context)
        : PortableDevice(traits), info_(info), context_(std::move(context)) {}

    std::string description() const override {
        return fmt::format("{} ({}subgroups of {}{}; {})", info_.name, info_.is_software ? "software, " : "",
                           traits().subgroup_size, traits().row_dot_lanes ? ", DPAS" : "", info_.driver);
    }
    // Without Level Zero's management interface, a device does not say what other programs use.
    int64_t free_memory() const override {
        const int64_t unused = info_.memory_bytes - allocated_bytes_;
        return info_.is_software ? std::min(unused, available_memory()) : unused;
    }
    Result<double> measure_read_bandwidth() override {
        return time_reading(info_.largest_allocation, info_.is_software);
    }

    // Drivers give memory only at its first use, so the limits are checked here.
    Result<std::unique_ptr<Buffer>> allocate(int64_t wanted) override {
        if (wanted > info_.largest_allocation)
            return fail("out of memory on {}: {} are needed in one piece, and its driver gives at most {}", info_.name,
                        format_bytes(wanted), format_bytes(info_.largest_allocation));
        const int64_t bytes = round_up(std::max<int64_t>(wanted, 1), tensor_alignment), free = free_memory();
        std::byte* memory = bytes <= free ? context_->allocate(bytes) : nullptr;
        if (!memory)
            return fail("out of memory on {}: {} more are needed, and {} are free", info_.name, format_bytes(bytes),
                        format_bytes(free));
        return std::make_unique<OwnedBuffer>(*context_, memory, allocated_bytes_, bytes);
    }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        SKIFF_ASSIGN(auto buffer, allocate(bytes_for(type, {})));
        SKIFF_ASSIGN(const auto stream, create_stream());
        SKIFF_TRY(upload_portable(*stream, {buffer.get()}, type, source.bytes));
        source.release();
        return buffer;
    }

    Result<std::unique_ptr<Stream>> create_stream() override { return make_stream(*context_); }

private:
    using OwnedKernel = std::unique_ptr<sycl_plugin::Kernel>;

    Result<sycl_plugin::Kernel*> find_kernel(const kl::Program& program) {
        SKIFF_TRY(check_fit(program, info_.name, info_.workgroup_memory_bytes, info_.largest_workgroup));
        const std::string source = print_opencl(program, {OpenClFeatures::intel, info_.exact_division});
        return kernels_.find(fingerprint(source), [&]() -> Result<OwnedKernel> {
            const std::string doing = "compiling kernel " + program.name;
            log_message(LogLevel::debug, "{}", doing);
            std::string options = info_.exact_division ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
            // The optimizer of Intel's CPU runtime gives the routing kernel wrong results.
            if (info_.is_software) options += " -cl-opt-disable";
            sycl_plugin::Kernel* kernel = nullptr;
            SKIFF_TRY(check(context_->compile(source.c_str(), opencl_entry, options.c_str(), &kernel), doing));
            return OwnedKernel(kernel);
        });
    }

    Result<std::unique_ptr<Plan>> compile(Schedule schedule, const KernelOf& kernel_of) override {
        return make_plan(std::move(schedule), kernel_of,
                         [this](const kl::Program& program) { return find_kernel(program); });
    }

    DeviceInfo info_;
    std::unique_ptr<Context> context_;
    CompiledOnce<OwnedKernel> kernels_;
    std::atomic<int64_t> allocated_bytes_ = 0;
};

Result<int> count_devices() {
    SKIFF_TRY(plugin());
    int count = 0;
    SKIFF_TRY(check((*plugin())->count_devices(&count), "looking for devices"));
    if (count == 0) return fail("SYCL finds no device with one of Intel's drivers");
    return count;
}

Result<DeviceInfo> describe(int index) {
    SKIFF_TRY(count_devices());
    DeviceInfo info = {};
    SKIFF_TRY(check((*plugin())->describe(index, &info), "asking about a device"));
    return info;
}

bool imitates_gpu(int index) {
    if (!may_have_gpu()) return true;
    const Result<DeviceInfo> info = describe(index);
    return info && info->is_software;
}

Result<std::unique_ptr<Device>> open_gpu(int index, const DeviceOptions& options) {
    SKIFF_ASSIGN(const auto without, unwanted_features("SKIFF_SYCL_WITHOUT", {"matrices"}));
    SKIFF_ASSIGN(const DeviceInfo info, describe(index));
    const GpuTraits traits = {.subgroup_size = sycl_plugin::subgroup_size,
                              .compute_units = info.compute_units,
                              .workgroup_memory_bytes = info.workgroup_memory_bytes,
                              .matrix_tiles = false,
                              .row_dot_lanes = without.contains("matrices") ? 0 : info.dpas_lanes};
    Context* context = nullptr;
    SKIFF_TRY(check((*plugin())->open(index, &context), fmt::format("opening {}", info.name)));
    return std::make_unique<SyclDevice>(with_options(traits, options), info, std::unique_ptr<Context>(context));
}

}  // namespace
}  // namespace sycl

Backend sycl_backend() { return {"sycl", 35, sycl::count_devices, sycl::open_gpu, sycl::imitates_gpu}; }

}  // namespace skiff
