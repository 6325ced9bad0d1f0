// The part of CUDA's driver interface that Skiff calls, declared here so that building needs no toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/result.h"

namespace skiff::cuda {

using Handle = void*;
using Address = uint64_t;

// What a driver call returns.
enum class Code : int { success = 0, out_of_memory = 2 };

enum class Attribute : int {
    multiprocessors = 16,
    major_version = 75,
    minor_version = 76,
    shared_bytes_per_block = 97,
    virtual_memory = 102,
    memory_pools = 115,
};

enum class FunctionAttribute : int { dynamic_shared_bytes = 8, shared_carveout_percent = 9 };

struct MemoryLocation {
    int on_device = 1;
    int index;
};

struct AllocationProperties {
    int pinned = 1;
    int handle_types = 0;
    MemoryLocation location;
    void* metadata = nullptr;
    uint64_t flags = 0;
};

struct MemoryAccess {
    MemoryLocation location;
    int read_and_write = 3;
};

struct DependentLaunchAttribute {
    int id = 6;
    alignas(8) int value[16] = {1};
};

struct LaunchConfig {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    Handle stream;
    const DependentLaunchAttribute* attributes;
    unsigned attribute_count;
};

// X(member, symbol, parameters)
#define SKIFF_CUDA_DRIVER(X)                                                                   \
    X(init, cuInit, (unsigned))                                                                \
    X(version, cuDriverGetVersion, (int*))                                                     \
    X(error_string, cuGetErrorString, (Code, const char**))                                    \
    X(device_count, cuDeviceGetCount, (int*))                                                  \
    X(device_name, cuDeviceGetName, (char*, int, int))                                         \
    X(device_attribute, cuDeviceGetAttribute, (int*, Attribute, int))                          \
    X(retain_context, cuDevicePrimaryCtxRetain, (Handle*, int))                                \
    X(set_context, cuCtxSetCurrent, (Handle))                                                  \
    X(memory_info, cuMemGetInfo_v2, (size_t*, size_t*))                                        \
    X(allocate, cuMemAlloc_v2, (Address*, size_t))                                             \
    X(free, cuMemFree_v2, (Address))                                                           \
    X(allocate_pooled, cuMemAllocAsync, (Address*, size_t, Handle))                            \
    X(allocate_host, cuMemHostAlloc, (void**, size_t, unsigned))                               \
    X(free_host, cuMemFreeHost, (void*))                                                       \
    X(granularity, cuMemGetAllocationGranularity, (size_t*, const AllocationProperties*, int)) \
    X(reserve_addresses, cuMemAddressReserve, (Address*, size_t, size_t, Address, uint64_t))   \
    X(free_addresses, cuMemAddressFree, (Address, size_t))                                     \
    X(create_memory, cuMemCreate, (uint64_t*, size_t, const AllocationProperties*, uint64_t))  \
    X(release_memory, cuMemRelease, (uint64_t))                                                \
    X(map, cuMemMap, (Address, size_t, size_t, uint64_t, uint64_t))                            \
    X(unmap, cuMemUnmap, (Address, size_t))                                                    \
    X(set_access, cuMemSetAccess, (Address, size_t, const MemoryAccess*, size_t))              \
    X(write, cuMemcpyHtoDAsync_v2, (Address, const void*, size_t, Handle))                     \
    X(read, cuMemcpyDtoHAsync_v2, (void*, Address, size_t, Handle))                            \
    X(copy, cuMemcpyDtoDAsync_v2, (Address, Address, size_t, Handle))                          \
    X(fill, cuMemsetD8Async, (Address, unsigned char, size_t, Handle))                         \
    X(create_stream, cuStreamCreate, (Handle*, unsigned))                                      \
    X(destroy_stream, cuStreamDestroy_v2, (Handle))                                            \
    X(finish_stream, cuStreamSynchronize, (Handle))                                            \
    X(create_event, cuEventCreate, (Handle*, unsigned))                                        \
    X(destroy_event, cuEventDestroy_v2, (Handle))                                              \
    X(record_event, cuEventRecordWithFlags, (Handle, Handle, unsigned))                        \
    X(finish_event, cuEventSynchronize, (Handle))                                              \
    X(elapsed_milliseconds, cuEventElapsedTime, (float*, Handle, Handle))                      \
    X(load_module, cuModuleLoadData, (Handle*, const void*))                                   \
    X(unload_module, cuModuleUnload, (Handle))                                                 \
    X(module_function, cuModuleGetFunction, (Handle*, Handle, const char*))                    \
    X(set_function_attribute, cuFuncSetAttribute, (Handle, FunctionAttribute, int))            \
    X(launch, cuLaunchKernelEx, (const LaunchConfig*, Handle, void**, void**))                 \
    X(begin_capture, cuStreamBeginCapture_v2, (Handle, int))                                   \
    X(end_capture, cuStreamEndCapture, (Handle, Handle*))                                      \
    X(instantiate_graph, cuGraphInstantiateWithFlags, (Handle*, Handle, uint64_t))             \
    X(destroy_graph, cuGraphDestroy, (Handle))                                                 \
    X(destroy_replay, cuGraphExecDestroy, (Handle))                                            \
    X(replay, cuGraphLaunch, (Handle, Handle))

// HIP fills one too, with the functions that it needs.
struct Driver {
    std::string_view api = "CUDA";
    bool has_events_in_graphs = true;

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments make a declaration
#define SKIFF_DECLARE(member, symbol, parameters) Code(*member) parameters;
    SKIFF_CUDA_DRIVER(SKIFF_DECLARE)
#undef SKIFF_DECLARE

    // `doing` completes "CUDA failed while ...".
    Status check(Code code, std::string_view doing) const;
};

// Opens and starts the driver on the first call, and gives the same answer ever after.
Status load_driver();
const Driver& driver();  // once that has succeeded

// A driver object and the call that destroys it.
using Owned = std::unique_ptr<void, Code (*)(Handle)>;

Result<Owned> create_stream(const Driver& cuda);
Result<Owned> create_event(const Driver& cuda);

}  // namespace skiff::cuda
