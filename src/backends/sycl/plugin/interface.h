// What libskiff_sycl.so offers. Another compiler builds it, so only plain data and virtual calls cross over, and no
// exception does.
#pragma once

#include <cstddef>
#include <cstdint>

namespace skiff::sycl_plugin {

constexpr int interface_version = 1;

// Null for success. A reason lasts until the thread's next call.
using Failure = const char*;

struct DeviceInfo {
    char name[256], driver[256];
    bool is_software, exact_division;
    int compute_units;
    int dpas_lanes;  // 0 without matrix units
    int64_t memory_bytes, largest_allocation, workgroup_memory_bytes, largest_workgroup;
};

// Every device that is listed has subgroups of this size.
constexpr int subgroup_size = 16;

class Kernel {
public:
    virtual ~Kernel() = default;
};

struct Dispatch {
    const Kernel* kernel;
    uint32_t workgroups[3], workgroup_size;
    std::byte* const* buffers;
    size_t buffer_count;
};

// In order.
class Queue {
public:
    virtual ~Queue() = default;

    virtual Failure copy(void* destination, const void* source, size_t bytes) = 0;
    virtual Failure fill(void* destination, std::byte value, size_t bytes) = 0;
    // With `seconds`, for which the queue must keep times, it waits and adds the kernel's.
    virtual Failure launch(const Dispatch& dispatch, double* seconds) = 0;
    virtual Failure finish() = 0;
};

// The caller deletes kernels and queues.
class Context {
public:
    virtual ~Context() = default;

    virtual std::byte* allocate(size_t bytes) = 0;  // null if there is no room
    virtual void release(std::byte* memory) = 0;
    // From OpenCL C, as print_opencl() gives it. Any thread may call this.
    virtual Failure compile(const char* source, const char* entry, const char* option, Kernel** kernel) = 0;
    virtual Failure create_queue(bool keeps_times, Queue** queue) = 0;
};

class Plugin {
public:
    virtual Failure count_devices(int* count) = 0;  // GPUs come first
    virtual Failure describe(int index, DeviceInfo* info) = 0;
    virtual Failure open(int index, Context** context) = 0;

protected:
    ~Plugin() = default;
};

}  // namespace skiff::sycl_plugin

// Null for another version of this interface.
extern "C" skiff::sycl_plugin::Plugin* skiff_sycl_plugin(int version);
