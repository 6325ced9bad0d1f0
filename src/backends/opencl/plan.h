#pragma once

#include "backends/opencl/loader.h"
#include "kernels/disk_cache.h"
#include "kernels/portable_device.h"

namespace skiff::opencl {

class GpuBuffer : public Buffer {
public:
    Owned<cl_mem> memory;
};

inline cl_mem memory_of(BufferRef place) {
    return place.buffer ? static_cast<GpuBuffer*>(place.buffer)->memory.get() : nullptr;
}

// Compiles each distinct program once, and keeps the driver's work on disk. Any thread may call it.
class Programs {
public:
    Programs(const Capabilities& capabilities, cl_context context) : capabilities_(capabilities), context_(context) {}
    Result<cl_program> find(const kl::Program& program);

private:
    Result<Owned<cl_program>> compile(const std::string& name, const std::string& source) const;
    Result<Owned<cl_program>> build(Result<Owned<cl_program>> program, const std::string& doing) const;

    const Capabilities& capabilities_;
    cl_context context_;
    DiskCache disk_{"opencl"};
    CompiledOnce<Owned<cl_program>> compiled_;
};

// A kernel object for each launch, whose arguments are set again only when the bindings change.
class QueuedPlan : public Plan {
public:
    static Result<std::unique_ptr<Plan>> create(Programs& programs, Schedule schedule, const KernelOf& kernel_of);

    // With `events`, it adds to them those of each step's launches.
    using Events = std::vector<std::vector<Owned<cl_event>>>;
    Status enqueue(cl_command_queue queue, const Bindings& bindings, Events* events = nullptr);

private:
    struct Dispatch {
        Owned<cl_kernel> kernel;
        std::string doing;  // for errors
        std::array<size_t, 3> invocations, workgroup;
        std::vector<Argument> arguments;
    };

    explicit QueuedPlan(Schedule schedule) : Plan(std::move(schedule)), dispatches_(this->schedule().steps.size()) {}
    Status bind(const Bindings& bindings);

    std::vector<std::vector<Dispatch>> dispatches_;  // by step
    std::optional<Bindings> bound_;
};

}  // namespace skiff::opencl
