// All that the back end asks of WebGPU. native/ has it through wgpu-native. Calls take only numbers, bytes and handles,
// and return when they have their answer, so that a WebAssembly build can import them from JavaScript through JSPI.
#pragma once

#include <memory>

#include "base/result.h"
#include "kernels/print_wgsl.h"

namespace skiff::webgpu {

// A buffer, a pipeline or a bind group. Work that has been started keeps what it uses.
class Object {
public:
    virtual ~Object() = default;
};
using Owned = std::unique_ptr<Object>;

// Both numbers are multiples of four.
struct Range {
    const Object* buffer;
    int64_t offset, bytes;
};

struct Dispatch {
    const Object* pipeline;
    const Object* bind_group;
    std::array<uint32_t, 3> workgroups;
};

struct Adapter {
    std::string name, driver;
    enum Kind { discrete, integrated, software } kind;
    int least_subgroup_size;  // for any kernel, if a probe finds no less; 1 without subgroups
    int64_t largest_binding, largest_uniform_binding;
    int storage_bindings, uniform_bindings;  // for one kernel
    int64_t workgroup_memory_bytes, largest_workgroup;
    WgslFeatures features;
};

// A device and its queue. Work runs in the order of the calls, which any thread may make. Once the device is lost,
// every call says so.
class Gpu {
public:
    explicit Gpu(Adapter description) : adapter(std::move(description)) {}
    virtual ~Gpu() = default;

    virtual Result<Owned> create_buffer(int64_t bytes) = 0;
    virtual Result<Owned> compile(const std::string& source, std::span<const WgslBinding> bindings) = 0;
    virtual Result<Owned> bind(const Object& pipeline, std::span<const Range> ranges) = 0;

    virtual Status write(const Range& destination, const std::byte* source) = 0;  // takes a copy
    virtual Status copy(const Range& destination, const Range& source) = 0;       // between different buffers
    virtual Status run(std::span<const Dispatch> dispatches) = 0;
    // These two wait for all earlier work.
    virtual Status read(std::byte* destination, const Range& source) = 0;
    virtual Status wait() = 0;

    Adapter adapter;  // its user may ask for less
};

// Discrete GPUs first, software last. Fails with the reason if there is none.
const Result<std::vector<Adapter>>& adapters();
Result<std::unique_ptr<Gpu>> open_adapter(int index);

}  // namespace skiff::webgpu
