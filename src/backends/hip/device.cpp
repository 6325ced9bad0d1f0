// AMD's GPUs: the portable kernels, on CUDA's host code.
#include "backends/cuda/memory.h"
#include "backends/cuda/stream.h"
#include "backends/hip/runtime.h"
#include "base/strings.h"
#include "kernels/disk_cache.h"
#include "kernels/portable_device.h"
#include "kernels/print_hip.h"

namespace skiff {
namespace hip {
namespace {

class AmdGpu : public cuda::Gpu {
public:
    static Result<std::unique_ptr<AmdGpu>> open(int index, const std::string& architecture) {
        std::unique_ptr<AmdGpu> gpu(new AmdGpu(index, architecture));
        SKIFF_TRY(gpu->read_name());
        SKIFF_TRY(gpu->open_context());
        return gpu;
    }

private:
    AmdGpu(int index, std::string architecture) : Gpu(*runtime(), index), architecture_(std::move(architecture)) {}

    std::string cache_key(const std::string& source) const {
        return fmt::format("hiprtc {} {} {}\n{}", compiler()->version(), runtime_version(), architecture_, source);
    }
    std::optional<std::string> find_compiled(const std::string& source) const override {
        return disk_.find(cache_key(source));
    }
    Result<std::string> compile(const std::string& source) const override {
        Result<std::string> code =
            compiler()->compile(source, {}, {"--offload-arch=" + architecture_, "-std=c++17", "-O3", "-w"});
        if (!code) return code.error().within("hipRTC could not compile a kernel for " + architecture_);
        disk_.store(cache_key(source), *code);
        return code;
    }

    std::string architecture_;
    DiskCache disk_{"hip"};
};

class HipDevice : public PortableDevice {
public:
    HipDevice(const GpuTraits& traits, const HipFeatures& features, std::string architecture,
              std::unique_ptr<AmdGpu> gpu)
        : PortableDevice(traits), features_(features), architecture_(std::move(architecture)), gpu_(std::move(gpu)) {}

    std::string description() const override {
        const int version = runtime_version();
        return fmt::format("{} ({}, waves of {}{}; HIP {}.{}.{})", gpu_->name(),
                           architecture_.substr(0, architecture_.find(':')), features_.wave_size,
                           traits().matrix_tiles ? ", matrices" : "", version / 10'000'000, version / 100'000 % 100,
                           version % 100'000);
    }
    int64_t free_memory() const override { return gpu_->free_memory(); }
    Result<double> measure_read_bandwidth() override { return time_reading(free_memory(), false); }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return cuda::allocate_buffer(*gpu_, bytes); }
    Result<std::unique_ptr<HostBuffer>> allocate_host(int64_t bytes) override {
        return cuda::allocate_pinned(*gpu_, bytes);
    }
    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        if (!uploads_) {
            SKIFF_ASSIGN(uploads_, create_stream());
        }
        SKIFF_ASSIGN(auto buffer, allocate(bytes_for(type, {})));
        SKIFF_TRY(upload_portable(*uploads_, {buffer.get()}, type, source.bytes));
        source.release();
        return buffer;
    }

    Result<std::unique_ptr<Stream>> create_stream() override { return cuda::make_stream(*gpu_); }

private:
    Result<std::unique_ptr<Plan>> compile(Schedule schedule, const KernelOf& kernel_of) override {
        return cuda::make_plan(*gpu_, std::move(schedule), [&](const Step& step) -> Result<std::vector<cuda::Launch>> {
            SKIFF_ASSIGN(const PortableKernel kernel, kernel_of(step));
            return cuda::printed_launches(kernel,
                                          [&](const kl::Program& program) { return print_hip(program, features_); });
        });
    }

    HipFeatures features_;
    std::string architecture_;
    std::unique_ptr<AmdGpu> gpu_;
    std::unique_ptr<Stream> uploads_;
};

Result<int> count_devices() {
    constexpr cuda::Code no_device{100};
    SKIFF_TRY(runtime());
    int count = 0;
    if (const cuda::Code code = runtime()->device_count(&count); code != no_device)
        SKIFF_TRY(runtime()->check(code, "counting GPUs"));
    if (count == 0) return fail("ROCm finds no GPU");
    return count;
}

Result<std::unique_ptr<Device>> open_gpu(int index, const DeviceOptions& options) {
    SKIFF_ASSIGN(const auto without, unwanted_features("SKIFF_HIP_WITHOUT", {"matrices"}));
    SKIFF_TRY(compiler());
    SKIFF_ASSIGN(const Properties properties, properties_of(index));
    HipFeatures features = hip_features(properties.architecture);
    if (without.contains("matrices")) features.matrices = HipFeatures::no_matrices;
    if (properties.wave_size != features.wave_size)
        return fail("{} has waves of {}, and Skiff expects {}", printable(properties.architecture),
                    properties.wave_size, features.wave_size);
    const GpuTraits traits = {.subgroup_size = features.wave_size,
                              .compute_units = properties.compute_units,
                              .workgroup_memory_bytes = properties.workgroup_memory_bytes,
                              .matrix_tiles = features.matrices != HipFeatures::no_matrices};
    SKIFF_ASSIGN(std::unique_ptr<AmdGpu> gpu, AmdGpu::open(index, properties.architecture));
    return std::make_unique<HipDevice>(with_options(traits, options), features, properties.architecture,
                                       std::move(gpu));
}

}  // namespace
}  // namespace hip

// Below Vulkan, which has run on hardware.
Backend hip_backend() { return {"hip", 45, hip::count_devices, hip::open_gpu}; }

}  // namespace skiff
