// The only file that needs DPC++.
#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <sycl/backend/opencl.hpp>
#include <sycl/sycl.hpp>
#include <vector>

#include "backends/sycl/plugin/interface.h"

namespace skiff::sycl_plugin {
namespace {

namespace experimental = sycl::ext::oneapi::experimental;

template <class Body>
Failure guarded(const Body& body) {
    thread_local std::string reason;
    try {
        body();
        return nullptr;
    } catch (const std::exception& error) {
        reason = error.what();
        return reason.c_str();
    }
}

template <class Handle>
auto owned(Handle handle, cl_int (*release)(Handle)) {
    return std::unique_ptr<std::remove_pointer_t<Handle>, decltype(release)>(handle, release);
}

// A device that SYCL reaches through OpenCL has a compiler of its own.
sycl::kernel build_in_driver(const sycl::context& context, const char* source, const char* entry, const char* options) {
    constexpr auto opencl = sycl::backend::opencl;
    const auto native = owned(sycl::get_native<opencl>(context), clReleaseContext);
    const auto device = owned(sycl::get_native<opencl>(context.get_devices()[0]), clReleaseDevice);
    cl_int result = CL_SUCCESS;
    const auto program = owned(clCreateProgramWithSource(native.get(), 1, &source, nullptr, &result), clReleaseProgram);
    if (result == CL_SUCCESS) result = clBuildProgram(program.get(), 0, nullptr, options, nullptr, nullptr);
    const auto kernel =
        owned(result == CL_SUCCESS ? clCreateKernel(program.get(), entry, &result) : nullptr, clReleaseKernel);
    if (result == CL_SUCCESS) return sycl::make_kernel<opencl>(kernel.get(), context);
    size_t size = 0;
    clGetProgramBuildInfo(program.get(), device.get(), CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
    std::string log(size, '\0');
    clGetProgramBuildInfo(program.get(), device.get(), CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
    throw std::runtime_error("OpenCL gave error " + std::to_string(result) + ": " + log);
}

// Level Zero takes only SPIR-V, which DPC++ makes with Intel's offline compiler.
sycl::kernel build_with_ocloc(const sycl::context& context, const char* source, const char* entry,
                              const char* options) {
    if (!context.get_devices()[0].ext_oneapi_can_build(experimental::source_language::opencl))
        throw std::runtime_error("Level Zero needs a recent libocloc.so; install it, or Intel's OpenCL driver");
    auto text = experimental::create_kernel_bundle_from_source(context, experimental::source_language::opencl,
                                                               std::string(source));
    return experimental::build(text, experimental::properties{experimental::build_options(options)})
        .ext_oneapi_get_kernel(entry);
}

class BuiltKernel : public Kernel {
public:
    explicit BuiltKernel(sycl::kernel built) : kernel(std::move(built)) {}
    sycl::kernel kernel;
};

class OrderedQueue : public Queue {
public:
    explicit OrderedQueue(sycl::queue queue) : queue_(std::move(queue)) {}

    Failure copy(void* destination, const void* source, size_t bytes) override {
        return guarded([&] { queue_.memcpy(destination, source, bytes); });
    }
    Failure fill(void* destination, std::byte value, size_t bytes) override {
        return guarded([&] { queue_.memset(destination, static_cast<int>(value), bytes); });
    }
    Failure launch(const Dispatch& dispatch, double* seconds) override {
        return guarded([&] {
            const sycl::event event = queue_.submit([&](sycl::handler& handler) {
                for (size_t i = 0; i < dispatch.buffer_count; i++) {
                    handler.set_arg(static_cast<int>(2 * i), static_cast<void*>(dispatch.buffers[i]));
                    handler.set_arg(static_cast<int>(2 * i + 1), uint64_t{0});
                }
                // SYCL's last axis is OpenCL's first.
                const size_t size = dispatch.workgroup_size;
                const sycl::range<3> all(dispatch.workgroups[2], dispatch.workgroups[1], dispatch.workgroups[0] * size);
                handler.parallel_for(sycl::nd_range<3>(all, {1, 1, size}),
                                     static_cast<const BuiltKernel*>(dispatch.kernel)->kernel);
            });
            using namespace sycl::info::event_profiling;
            if (seconds)
                *seconds +=
                    1e-9 * (event.get_profiling_info<command_end>() - event.get_profiling_info<command_start>());
        });
    }
    Failure finish() override {
        return guarded([&] { queue_.wait_and_throw(); });
    }

private:
    sycl::queue queue_;
};

class DeviceContext : public Context {
public:
    explicit DeviceContext(const sycl::device& device) : device_(device), context_(device) {}

    std::byte* allocate(size_t bytes) override {
        constexpr size_t alignment = 256;
        void* memory = nullptr;
        guarded([&] { memory = sycl::aligned_alloc_device(alignment, bytes, device_, context_); });
        return static_cast<std::byte*>(memory);
    }
    void release(std::byte* memory) override {
        guarded([&] { sycl::free(memory, context_); });
    }

    Failure compile(const char* source, const char* entry, const char* option, Kernel** kernel) override {
        return guarded([&] {
            const auto build = device_.get_backend() == sycl::backend::opencl ? build_in_driver : build_with_ocloc;
            *kernel = new BuiltKernel(build(context_, source, entry, option));
        });
    }

    Failure create_queue(bool keeps_times, Queue** queue) override {
        using namespace sycl::property::queue;
        // Without a handler, a fault in a kernel would end the program.
        const auto rethrow = [](const sycl::exception_list& faults) {
            if (faults.size() > 0) std::rethrow_exception(*faults.begin());
        };
        return guarded([&] {
            const auto properties =
                keeps_times ? sycl::property_list{in_order(), enable_profiling()} : sycl::property_list{in_order()};
            *queue = new OrderedQueue(sycl::queue(context_, device_, rethrow, properties));
        });
    }

private:
    sycl::device device_;
    sycl::context context_;
};

bool can_run_kernels(const sycl::device& device) {
    const bool takes_opencl =
        device.get_backend() == sycl::backend::ext_oneapi_level_zero || device.get_backend() == sycl::backend::opencl;
    constexpr uint32_t intel = 0x8086;
    // Intel's CPU runtime gives the number of the processor's maker.
    const bool is_intels = device.get_info<sycl::info::device::vendor_id>() == intel ||
                           device.get_platform().get_info<sycl::info::platform::name>().starts_with("Intel");
    return takes_opencl && is_intels && device.has(sycl::aspect::usm_device_allocations) &&
           std::ranges::count(device.get_info<sycl::info::device::sub_group_sizes>(), subgroup_size) > 0;
}

class Runtime : public Plugin {
public:
    Failure count_devices(int* count) override {
        return guarded([&] { *count = static_cast<int>(devices().size()); });
    }

    Failure describe(int index, DeviceInfo* info) override {
        return guarded([&] {
            namespace query = sycl::info::device;
            const sycl::device& device = devices().at(index);
            std::snprintf(info->name, sizeof info->name, "%s", device.get_info<query::name>().c_str());
            std::snprintf(info->driver, sizeof info->driver, "%s %s",
                          device.get_backend() == sycl::backend::opencl ? "OpenCL" : "Level Zero",
                          device.get_info<query::driver_version>().c_str());
            info->is_software = !device.is_gpu();
            info->exact_division = std::ranges::count(device.get_info<query::single_fp_config>(),
                                                      sycl::info::fp_config::correctly_rounded_divide_sqrt) > 0;
            info->compute_units = static_cast<int>(device.get_info<query::max_compute_units>());
            // Those are vector engines, of which a core has eight or more.
            if (device.is_gpu()) info->compute_units = std::max(info->compute_units / 8, 1);
            // DPAS works in the narrowest subgroups that the GPU has.
            const bool has_dpas = device.is_gpu() && device.has(sycl::aspect::ext_intel_matrix);
            info->dpas_lanes =
                has_dpas ? static_cast<int>(std::ranges::min(device.get_info<query::sub_group_sizes>())) : 0;
            info->memory_bytes = static_cast<int64_t>(device.get_info<query::global_mem_size>());
            info->largest_allocation = static_cast<int64_t>(device.get_info<query::max_mem_alloc_size>());
            info->workgroup_memory_bytes = static_cast<int64_t>(device.get_info<query::local_mem_size>());
            info->largest_workgroup = static_cast<int64_t>(device.get_info<query::max_work_group_size>());
        });
    }

    Failure open(int index, Context** context) override {
        return guarded([&] { *context = new DeviceContext(devices().at(index)); });
    }

private:
    // A GPU may appear twice, and then comes first through OpenCL, which needs no other compiler.
    static const std::vector<sycl::device>& devices() {
        static const std::vector<sycl::device> usable = [] {
            std::vector<sycl::device> all = sycl::device::get_devices();
            std::erase_if(all, [](const sycl::device& device) { return !can_run_kernels(device); });
            std::ranges::stable_sort(all, {}, [](const sycl::device& device) {
                return std::pair(!device.is_gpu(), device.get_backend() != sycl::backend::opencl);
            });
            return all;
        }();
        return usable;
    }
};

}  // namespace
}  // namespace skiff::sycl_plugin

skiff::sycl_plugin::Plugin* skiff_sycl_plugin(int version) {
    static skiff::sycl_plugin::Runtime runtime;
    return version == skiff::sycl_plugin::interface_version ? &runtime : nullptr;
}
