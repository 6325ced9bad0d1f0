#include "backends/hip/runtime.h"

#include <cstring>

#include "base/strings.h"

namespace skiff::hip {
namespace {

using cuda::Code;
using cuda::Handle;

// The start of hipDeviceProp_t as ROCm 5 had it, which later releases still give under a function of its own.
struct DeviceProperties {
    char name[256];
    size_t memory_bytes, shared_bytes_per_block;
    int registers_per_block, wave_size;
    char limits[56];
    int compute_units;
    char features[56];
    char architecture[256];
    char rest[140];
};
static_assert(sizeof(DeviceProperties) == 792 && offsetof(DeviceProperties, compute_units) == 336 &&
              offsetof(DeviceProperties, architecture) == 396);

// Those that differ from CUDA's.
struct {
    Code (*properties)(DeviceProperties*, int);
    Code (*set_device)(int);
    Code (*record_event)(Handle, Handle);
    Code (*launch)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
                   void**);
} own;

// X(member of cuda::Driver, symbol)
// clang-format off
#define SKIFF_HIP_ALIKE(X) \
    X(version, hipRuntimeGetVersion) X(error_string, hipDrvGetErrorString) \
    X(device_count, hipGetDeviceCount) X(device_name, hipDeviceGetName) X(memory_info, hipMemGetInfo) \
    X(allocate, hipMalloc) X(free, hipFree) X(allocate_host, hipHostMalloc) X(free_host, hipHostFree) \
    X(write, hipMemcpyHtoDAsync) X(read, hipMemcpyDtoHAsync) X(copy, hipMemcpyDtoDAsync) X(fill, hipMemsetD8Async) \
    X(create_stream, hipStreamCreateWithFlags) X(destroy_stream, hipStreamDestroy) \
    X(finish_stream, hipStreamSynchronize) X(create_event, hipEventCreateWithFlags) X(destroy_event, hipEventDestroy) \
    X(finish_event, hipEventSynchronize) X(elapsed_milliseconds, hipEventElapsedTime) \
    X(load_module, hipModuleLoadData) X(unload_module, hipModuleUnload) X(module_function, hipModuleGetFunction) \
    X(begin_capture, hipStreamBeginCapture) X(end_capture, hipStreamEndCapture) \
    X(instantiate_graph, hipGraphInstantiateWithFlags) X(destroy_graph, hipGraphDestroy) \
    X(destroy_replay, hipGraphExecDestroy) X(replay, hipGraphLaunch)
// clang-format on

// Older compilers round division and square roots otherwise, and lack the newer matrix instructions.
constexpr int newest_major_version = 7, oldest_major_version = 6;

Result<SharedLibrary> open_library(std::string_view name, int newest, int oldest) {
    std::vector<std::string> folders = {"", "/opt/rocm/lib/"}, names;
    if (const auto root = environment("ROCM_PATH")) folders.insert(folders.begin(), *root + "/lib/");
    for (const std::string& folder : folders)
        for (int major = newest; major >= oldest; major--)
            names.push_back(fmt::format("{}{}.so.{}", folder, name, major));
    return SharedLibrary::open(names);
}

void adapt(cuda::Driver& driver) {
    // A thread is given a device's number, not a context.
    driver.retain_context = [](Handle* context, int index) {
        *context = reinterpret_cast<Handle>(static_cast<intptr_t>(index));  // NOLINT(performance-no-int-to-ptr)
        return own.set_device(index);
    };
    driver.set_context = [](Handle context) {
        return own.set_device(static_cast<int>(reinterpret_cast<intptr_t>(context)));
    };
    // With no attribute set, neither virtual memory nor pools are used.
    driver.device_attribute = [](int* value, cuda::Attribute, int) { return *value = 0, Code::success; };
    driver.record_event = [](Handle event, Handle stream, unsigned) { return own.record_event(event, stream); };
    driver.launch = [](const cuda::LaunchConfig* config, Handle function, void** parameters, void** extra) {
        return own.launch(function, config->grid[0], config->grid[1], config->grid[2], config->block[0],
                          config->block[1], config->block[2], config->shared_bytes, config->stream, parameters, extra);
    };
}

Result<cuda::Driver> open_runtime() {
    const auto library = open_library("libamdhip64", newest_major_version, oldest_major_version);
    if (!library) return library.error().within("no ROCm 6 or 7 (install it, or set ROCM_PATH)");
    cuda::Driver driver = {.api = "HIP", .has_events_in_graphs = false};
#define SKIFF_BIND(member, symbol) SKIFF_TRY(library->bind(driver.member, #symbol));
    SKIFF_HIP_ALIKE(SKIFF_BIND)
#undef SKIFF_BIND
    SKIFF_TRY(library->bind(own.properties, "hipGetDevicePropertiesR0000"));
    SKIFF_TRY(library->bind(own.set_device, "hipSetDevice"));
    SKIFF_TRY(library->bind(own.record_event, "hipEventRecord"));
    SKIFF_TRY(library->bind(own.launch, "hipModuleLaunchKernel"));
    adapt(driver);
    return driver;
}

Result<cuda::RuntimeCompiler> open_compiler() {
    const int major = runtime_version() / 10'000'000;
    const auto library = open_library("libhiprtc", major, major);
    if (!library) return library.error().within("ROCm's run-time compiler is missing (install hipRTC)");
    cuda::RuntimeCompiler hiprtc;
    SKIFF_TRY(hiprtc.bind(*library, "hiprtc", "Code"));
    return hiprtc;
}

}  // namespace

const Result<cuda::Driver>& runtime() {
    static const Result<cuda::Driver> opened = open_runtime();
    return opened;
}

const Result<cuda::RuntimeCompiler>& compiler() {
    static const Result<cuda::RuntimeCompiler> opened = open_compiler();
    return opened;
}

Result<Properties> properties_of(int index) {
    DeviceProperties found = {};
    SKIFF_TRY(runtime()->check(own.properties(&found, index), "asking for the GPU's properties"));
    return Properties{{found.architecture, strnlen(found.architecture, sizeof found.architecture)},
                      found.wave_size,
                      found.compute_units,
                      static_cast<int64_t>(found.shared_bytes_per_block)};
}

int runtime_version() {
    int version = 0;
    runtime()->version(&version);
    return version;
}

}  // namespace skiff::hip
