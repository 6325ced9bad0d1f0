// Buffers, plans and streams, on the plug-in's queues.
#pragma once

#include "backends/sycl/plugin/interface.h"
#include "kernels/portable_device.h"

namespace skiff::sycl {

// "SYCL failed while ...: REASON"
Status check(sycl_plugin::Failure failure, std::string_view doing);

class GpuBuffer : public Buffer {
public:
    std::byte* address = nullptr;
};

// The kernel must outlive the plan.
using FindKernel = std::function<Result<sycl_plugin::Kernel*>(const kl::Program&)>;

Result<std::unique_ptr<Plan>> make_plan(Schedule schedule, const KernelOf& kernel_of, const FindKernel& find);
Result<std::unique_ptr<Stream>> make_stream(sycl_plugin::Context& context);

}  // namespace skiff::sycl
