#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "mock.h"

namespace {

constexpr int invalid_context = 201, invalid_handle = 400, capture_unsupported = 900;
constexpr size_t gpu_bytes = size_t{4} << 30, granule = 2 << 20;

using Work = std::vector<std::function<void()>>;

// A stream, an event, a graph, a module or a function.
struct Object {
    bool is_capturing = false;
    Work work;
    std::string name;
    void *library = nullptr, *function = nullptr;
    std::map<std::string, Object*> functions;
};

struct State {
    std::recursive_mutex mutex;
    std::ofstream trace{mock::setting("MOCK_GPU_TRACE")};
    std::map<void*, size_t> alive;  // with the bytes of those that are memory
    std::map<void*, int> numbers;
    int made = 0;
    ~State() { trace << "alive " << alive.size() << "\n"; }
} state;

thread_local bool has_device = false;

template <class T>
T* keep(T* made, size_t bytes = 0) {
    state.alive[made] = bytes;
    state.numbers[made] = state.made++;
    return made;
}

// The same from run to run, which addresses are not.
std::string name_of(const void* place) {
    auto found = state.alive.upper_bound(const_cast<void*>(place));
    if (found == state.alive.begin()) return "host";
    const size_t offset = static_cast<const char*>(place) - static_cast<char*>((--found)->first);
    if (offset > 0 && offset >= found->second) return "host";
    return "#" + std::to_string(state.numbers[found->first]) + "+" + std::to_string(offset);
}

template <class T>
void show(const T& value) {
    if constexpr (std::is_pointer_v<T>)
        state.trace << ' ' << name_of(value);
    else
        state.trace << ' ' << value;
}

// Traces a call, and runs it unless it is to fail.
template <class... Shown>
int call(const std::string& name, bool needs_device, const std::function<int()>& body, const Shown&... shown) {
    const std::lock_guard lock(state.mutex);
    state.trace << name;
    (show(shown), ...);
    state.trace << '\n';
    if (const std::string failure = mock::setting("MOCK_GPU_FAIL"); failure.starts_with(name + " "))
        return std::stoi(failure.substr(name.size()));
    return needs_device && !has_device ? invalid_context : body();
}

template <class... Shown>
int call(const std::string& name, const std::function<int()>& body, const Shown&... shown) {
    return call(name, true, body, shown...);
}

int enqueue(Object* stream, const std::function<void()>& work) {
    if (!state.alive.contains(stream)) return invalid_handle;
    stream->is_capturing ? stream->work.push_back(work) : work();
    return 0;
}

int create(const char* name, Object** made) {
    return call(name, [&] { return *made = keep(new Object), 0; });
}

int destroy(const char* name, Object* object) {
    const auto body = [&] {
        if (!state.alive.erase(object)) return invalid_handle;
        for (const auto& function : object->functions) delete function.second;
        return delete object, 0;
    };
    return call(name, body, object);
}

void* map_pages(size_t bytes, int access) {
    return keep(mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0), bytes);
}

int allocate(const char* name, void** made, size_t bytes) {
    return call(
        name, [&] { return bytes > gpu_bytes ? 2 : (*made = map_pages(bytes, PROT_READ | PROT_WRITE), 0); }, bytes);
}

int release(const char* name, void* memory) {
    const auto body = [&] {
        const auto found = state.alive.extract(memory);
        return found ? munmap(memory, found.mapped()) : invalid_handle;
    };
    return call(name, body, memory);
}

int copy(const char* name, void* to, const void* from, size_t bytes, Object* stream) {
    const auto work = [=] {
        if (bytes > 0) std::memcpy(to, from, bytes);
    };
    return call(name, [&] { return enqueue(stream, work); }, to, from, bytes, stream);
}

int launch(Object* function, std::array<unsigned, 3> grid, unsigned size, Object* stream, void** parameters) {
    if (!function->function) return enqueue(stream, [] {});
    std::vector<void*> values(*static_cast<const int*>(dlsym(function->library, "parameter_count")));
    for (size_t i = 0; i < values.size(); i++) values[i] = *static_cast<void**>(parameters[i]);
    return enqueue(stream, [=]() mutable {
        std::vector<void*> places;
        places.reserve(values.size());
        for (void*& value : values) places.push_back(static_cast<void*>(&value));
        reinterpret_cast<mock::RunGrid*>(dlsym(function->library, "run_grid"))(function->function, places.data(),
                                                                               grid.data(), size);
    });
}

struct LaunchConfig {
    std::array<unsigned, 3> grid, block;
    unsigned shared_bytes;
    Object* stream;
    const int* attributes;
    unsigned attribute_count;
};

}  // namespace

// Defines a function under both of its names. Parameters past those that it reads are left out.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define BOTH(cuda, hip, parameters, ...)        \
    int cuda parameters { return __VA_ARGS__; } \
    int hip parameters { return __VA_ARGS__; }
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {

BOTH(cuGetErrorString, hipDrvGetErrorString, (int, const char** text), *text = "as the test asked", 0)
BOTH(cuDeviceGetCount, hipGetDeviceCount, (int* count),
     call("count", false, [&] { return *count = mock::setting("MOCK_GPU_TWINS").empty() ? 1 : 2, 0; }))
BOTH(cuDeviceGetName, hipDeviceGetName, (char* name, int size), std::strncpy(name, "Mock GPU", size), 0)
BOTH(cuCtxSetCurrent, hipSetDevice, (), call("enter", false, [] { return has_device = true, 0; }))
BOTH(cuMemGetInfo_v2, hipMemGetInfo, (size_t* free, size_t* all),
     call("memory", [&] { return *free = *all = gpu_bytes, 0; }))
BOTH(cuMemAlloc_v2, hipMalloc, (void** made, size_t bytes), allocate("allocate", made, bytes))
BOTH(cuMemFree_v2, hipFree, (void* memory), release("free", memory))
BOTH(cuMemHostAlloc, hipHostMalloc, (void** made, size_t bytes), allocate("pin", made, bytes))
BOTH(cuMemFreeHost, hipHostFree, (void* memory), release("unpin", memory))
BOTH(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (void* to, void* from, size_t bytes, Object* stream),
     copy("write", to, from, bytes, stream))
BOTH(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void* to, void* from, size_t bytes, Object* stream),
     copy("read", to, from, bytes, stream))
BOTH(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (void* to, void* from, size_t bytes, Object* stream),
     copy("copy", to, from, bytes, stream))
BOTH(cuMemsetD8Async, hipMemsetD8Async, (void* to, unsigned char value, size_t bytes, Object* stream),
     call("fill", [&] { return enqueue(stream, [=] { std::memset(to, value, bytes); }); }, to, int{value}, bytes))
BOTH(cuStreamCreate, hipStreamCreateWithFlags, (Object * *made), create("create_stream", made))
BOTH(cuStreamDestroy_v2, hipStreamDestroy, (Object * stream), destroy("destroy_stream", stream))
BOTH(cuStreamSynchronize, hipStreamSynchronize, (Object * stream),
     call("finish", [&] { return stream->is_capturing ? capture_unsupported : 0; }, stream))
BOTH(cuEventCreate, hipEventCreateWithFlags, (Object * *made), create("create_event", made))
BOTH(cuEventDestroy_v2, hipEventDestroy, (Object * event), destroy("destroy_event", event))
BOTH(cuEventSynchronize, hipEventSynchronize, (Object * event), call("finish_event", [] { return 0; }, event))
BOTH(cuEventElapsedTime, hipEventElapsedTime, (float* milliseconds),
     call("elapsed", [&] { return *milliseconds = 1, 0; }))
BOTH(cuModuleUnload, hipModuleUnload, (Object * module), destroy("unload", module))
BOTH(cuModuleGetFunction, hipModuleGetFunction, (Object * *found, Object* module, const char* name),
     call(
         "find",
         [&] {
             *found = module->functions[name] =
                 new Object{.name = name,
                            .library = module->library,
                            .function = module->library ? dlsym(module->library, name) : nullptr};
             return module->library && !(*found)->function ? invalid_handle : 0;
         },
         std::string(name)))
BOTH(cuStreamBeginCapture_v2, hipStreamBeginCapture, (Object * stream, int mode),
     call("capture", [&] { return stream->is_capturing = true, 0; }, stream, mode))
BOTH(cuStreamEndCapture, hipStreamEndCapture, (Object * stream, Object** graph), call("end_capture", [&] {
         *graph = keep(new Object{.work = std::move(stream->work)});
         return *stream = {}, 0;
     }))
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (Object * *made, Object* graph),
     call("instantiate", [&] { return *made = keep(new Object(*graph)), 0; }))
BOTH(cuGraphDestroy, hipGraphDestroy, (Object * graph), destroy("destroy_graph", graph))
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, (Object * replay), destroy("destroy_replay", replay))
BOTH(cuGraphLaunch, hipGraphLaunch, (Object * replay, Object* stream),
     call(
         "replay",
         [&] {
             return enqueue(stream, [&] {
                 for (const auto& work : replay->work) work();
             });
         },
         replay))

int cuInit() {
    return call("init", false, [] { return 0; });
}
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDevicePrimaryCtxRetain(void** context) {
    return call("retain", false, [&] { return *context = &state, 0; });
}
// An H100's.
int cuDeviceGetAttribute(int* value, int which) {
    const std::map<int, int> values = {{16, 132},       {75, 9},  {76, 0}, {81, 228 << 10},
                                       {97, 227 << 10}, {102, 1}, {115, 1}};
    return call("attribute", false, [&] { return *value = values.at(which), 0; }, which);
}
int cuMemAllocAsync(void** made, size_t bytes) { return allocate("allocate_pooled", made, bytes); }
int cuMemGetAllocationGranularity(size_t* bytes) { return *bytes = granule, 0; }
int cuMemAddressReserve(void** made, size_t bytes) {
    return call("reserve", [&] { return *made = map_pages(bytes, PROT_NONE), 0; }, bytes);
}
int cuMemAddressFree(void* memory) { return release("unreserve", memory); }
int cuMemCreate(Object** made) { return create("create_memory", made); }
int cuMemRelease(Object* memory) { return destroy("release_memory", memory); }
int cuMemMap(void* at, size_t bytes) {
    return call("map", [&] { return bytes % granule ? 1 : 0; }, at, bytes);
}
int cuMemUnmap(void* at, size_t bytes) {
    return call("unmap", [&] { return mprotect(at, bytes, PROT_NONE); }, at, bytes);
}
int cuMemSetAccess(void* at, size_t bytes) {
    return call("access", [&] { return mprotect(at, bytes, PROT_READ | PROT_WRITE); }, at, bytes);
}
int cuEventRecordWithFlags(Object* event, Object* stream, unsigned as_node) {
    return call(
        "record", [&] { return stream->is_capturing == (as_node != 0) ? 0 : capture_unsupported; }, event, as_node);
}
int cuModuleLoadData(Object** made, const char* code) {
    return call("load", [&] { return *made = keep(new Object), 0; }, std::string(code));
}
int cuFuncSetAttribute(Object* function, int which, int value) {
    return call("size", [] { return 0; }, function->name, which, value);
}
int cuLaunchKernelEx(const LaunchConfig* config, Object* function, void** parameters) {
    const auto& [grid, block, shared_bytes, stream, attributes, attribute_count] = *config;
    return call(
        "launch", [&] { return launch(function, config->grid, config->block[0], config->stream, parameters); },
        function->name, grid[0], grid[1], grid[2], block[0], shared_bytes, *static_cast<void**>(parameters[0]),
        attribute_count ? "early" + std::to_string(attributes[0]) : "in_turn");
}

const char* ncclGetErrorString() { return "as the test asked"; }
int ncclCommInitAll(Object** made, int count, const int* gpus) {
    const auto body = [&] { return std::generate_n(made, count, [] { return keep(new Object); }), 0; };
    return call("join", body, count, gpus[count - 1]);
}
int ncclCommDestroy(Object* communicator) { return destroy("part", communicator); }
int ncclGroupStart() {
    return call("begin_group", [] { return 0; });
}
int ncclGroupEnd() {
    return call("end_group", [] { return 0; });
}
int ncclAllReduce(void* from, void* to, size_t count, int type, int operation, Object* communicator, Object* stream) {
    const auto body = [&] { return state.alive.contains(communicator) ? enqueue(stream, [] {}) : invalid_handle; };
    return call("all_reduce", body, from, to, count, type, operation, stream);
}

int hipRuntimeGetVersion(int* version) { return *version = 70'000'001, 0; }
int hipGetDevicePropertiesR0000(char* properties) {
    const std::string architecture = mock::setting("MOCK_GPU_ARCH");
    const size_t shared_bytes = 64 << 10;
    const int wave_size = architecture.starts_with("gfx9") ? 64 : 32, compute_units = 1;
    std::memcpy(properties + 264, &shared_bytes, sizeof shared_bytes);
    std::memcpy(properties + 276, &wave_size, sizeof wave_size);
    std::memcpy(properties + 336, &compute_units, sizeof compute_units);
    std::memcpy(properties + 396, architecture.c_str(), architecture.size() + 1);
    return 0;
}
int hipEventRecord(Object* event, Object* stream) {
    return call("record", [&] { return stream->is_capturing ? capture_unsupported : 0; }, event);
}
int hipModuleLoadData(Object** made, const char* code) {
    return call("load", [&] {
        void* library = dlopen(code, RTLD_NOW | RTLD_LOCAL);
        return library ? (*made = keep(new Object{.library = library}), 0) : invalid_handle;
    });
}
int hipModuleLaunchKernel(Object* function, unsigned x, unsigned y, unsigned z, unsigned size, unsigned /*size_y*/,
                          unsigned /*size_z*/, unsigned /*shared_bytes*/, Object* stream, void** parameters) {
    return call("launch", [&] { return launch(function, {x, y, z}, size, stream, parameters); }, function->name);
}
}
