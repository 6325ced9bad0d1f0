// OpenCL's loader, opened at run time, and what its devices offer.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <functional>
#include <memory>
#include <type_traits>

#include "kernels/portable.h"
#include "kernels/print_opencl.h"

namespace skiff::opencl {

// clang-format off
#define SKIFF_OPENCL_FUNCTIONS(X) \
    X(BuildProgram) X(CreateBuffer) X(CreateCommandQueue) X(CreateContext) X(CreateKernel) X(CreateProgramWithBinary) \
    X(CreateProgramWithSource) X(EnqueueCopyBuffer) X(EnqueueFillBuffer) X(EnqueueNDRangeKernel) X(EnqueueReadBuffer) \
    X(EnqueueWriteBuffer) X(Finish) X(Flush) X(GetDeviceIDs) X(GetDeviceInfo) X(GetEventProfilingInfo) \
    X(GetPlatformIDs) X(GetProgramBuildInfo) X(GetProgramInfo) X(ReleaseCommandQueue) X(ReleaseContext) \
    X(ReleaseEvent) X(ReleaseKernel) X(ReleaseMemObject) X(ReleaseProgram) X(SetKernelArg)
// clang-format on

struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SKIFF_DECLARE(name) decltype(&cl##name) name;
    SKIFF_OPENCL_FUNCTIONS(SKIFF_DECLARE)
#undef SKIFF_DECLARE
};

// Filled by the first successful all_devices().
extern Functions cl;

// GPUs first. Fails with the reason if there is none.
const Result<std::vector<cl_device_id>>& all_devices();

// "the device ran out of memory while starting kernels"
Status check(cl_int result, std::string_view doing);

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<cl_int(Handle)>>;

// For the functions that give a handle, and an error through their last parameter.
template <class Handle, class Make, class... Arguments>
Result<Owned<Handle>> create(std::string_view doing, cl_int (*release)(Handle), Make make, Arguments... arguments) {
    cl_int result = CL_SUCCESS;
    Owned<Handle> handle(make(arguments..., &result), release);
    SKIFF_TRY(check(result, doing));
    return handle;
}

// From a function that is called once for the size and once for the text. Empty if it fails.
template <class Ask, class... Arguments>
std::string text_of(Ask ask, Arguments... arguments) {
    size_t size = 0;
    if (ask(arguments..., 0, nullptr, &size) != CL_SUCCESS) return {};
    std::string text(size, '\0');
    ask(arguments..., size, text.data(), nullptr);
    return text.substr(0, text.find('\0'));
}

bool is_software(cl_device_id device);

struct Capabilities {
    cl_device_id device;
    std::string name, driver;
    int64_t memory_bytes, largest_allocation, largest_workgroup;
    GpuTraits traits;
    OpenClFeatures features;
    std::string build_options;
};

// Fails with what the device lacks. SKIFF_OPENCL_WITHOUT=subgroups keeps to standard OpenCL.
Result<Capabilities> capabilities_of(cl_device_id device);

}  // namespace skiff::opencl
