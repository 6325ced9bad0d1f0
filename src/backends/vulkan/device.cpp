#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "backends/vulkan/plan.h"
#include "backends/vulkan/stream.h"
#include "device/registry.h"
#include "kernels/strips.h"

namespace skiff {
namespace vulkan {
namespace {

class VulkanDevice : public Device {
public:
    VulkanDevice(std::unique_ptr<Gpu> gpu, std::unique_ptr<Pipelines> pipelines)
        : gpu_(std::move(gpu)), traits_(gpu_->capabilities().traits), pipelines_(std::move(pipelines)) {}

    std::string description() const override {
        const Capabilities& capabilities = gpu_->capabilities();
        return fmt::format("{} ({}subgroups of {}{}{}; {})", gpu_->name(),
                           capabilities.is_software() ? "software, " : "", traits_.subgroup_size,
                           capabilities.spirv.native.integer_dot ? ", integer dot" : "",
                           traits_.matrix_tiles ? ", matrices" : "", capabilities.driver);
    }
    int64_t free_memory() const override { return gpu_->free_memory(); }

    Result<double> measure_read_bandwidth() override {
        constexpr int64_t mebibyte = 1 << 20, repeats = 8;
        const int64_t most = std::min(free_memory(), gpu_->capabilities().largest_allocation) / 2;
        const int64_t bytes =
            std::min(most / mebibyte, gpu_->capabilities().is_software() ? int64_t{64} : 2048) * mebibyte;
        SKIFF_ASSIGN(const auto data, allocate(bytes));
        SKIFF_ASSIGN(const auto result, allocate(tensor_alignment));
        SKIFF_ASSIGN(const auto plan,
                     plan_of(build_read_test(bytes, traits_), {Format::f32, {bytes / 4}}, {Format::f32, {1}}));
        const Bindings bindings = {{{data.get()}}, {{result.get()}}};
        SKIFF_ASSIGN(const auto stream, create_stream());
        SKIFF_TRY(stream->fill({data.get()}, std::byte{0x9e}, bytes));
        SKIFF_TRY(stream->launch(*plan, bindings));
        SKIFF_TRY(stream->finish());
        const auto start = std::chrono::steady_clock::now();
        for (int64_t pass = 0; pass < repeats; pass++) SKIFF_TRY(stream->launch(*plan, bindings));
        SKIFF_TRY(stream->finish());
        return bytes * repeats / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return erased(allocate_buffer(*gpu_, bytes)); }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override { return erased(reserve_buffer(*gpu_, bytes)); }
    Result<std::unique_ptr<HostBuffer>> allocate_host(int64_t bytes) override { return pinned_.allocate(*gpu_, bytes); }

    Layout layout_for(const TensorType& type, Use use) const override { return portable_layout(type, use, traits_); }
    int64_t bytes_for(const TensorType& type, const Bounds& bounds) const override {
        return portable_bytes(type, bounds);
    }
    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        if (!uploads_) {
            SKIFF_ASSIGN(uploads_, create_stream());
        }
        SKIFF_ASSIGN(auto buffer, weights_.allocate(*gpu_, bytes_for(type, {})));
        SKIFF_TRY(upload_portable(*uploads_, {buffer.get()}, type, source.bytes));
        source.release();
        return buffer;
    }

    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        if (!has_portable(node)) return std::nullopt;
        return Kernel{std::string(op_name(node.op)), portable_scratch_bytes(node, bounds, traits_)};
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        const Bounds bounds = schedule.bounds;
        return erased<Plan>(RecordedPlan::create(*gpu_, *pipelines_, std::move(schedule), [&](const Step& step) {
            return build_portable(step.node, bounds, traits_);
        }));
    }
    Result<std::unique_ptr<Stream>> create_stream() override { return make_stream(*gpu_, pinned_); }

private:
    template <class Base = Buffer, class Derived>
    static Result<std::unique_ptr<Base>> erased(Result<std::unique_ptr<Derived>> made) {
        SKIFF_TRY(made);
        return *std::move(made);
    }

    // For a kernel that is no op's, from the first input of the bindings to their first output.
    Result<std::unique_ptr<RecordedPlan>> plan_of(const PortableKernel& kernel, TensorType input, TensorType output) {
        const Step step = {.node = {.inputs = {{0, std::move(input)}}, .outputs = {{1, std::move(output)}}},
                           .inputs = {{Location::input}},
                           .outputs = {{Location::output}}};
        return RecordedPlan::create(*gpu_, *pipelines_, {.steps = {step}}, [&](const Step&) { return kernel; });
    }

    std::unique_ptr<Gpu> gpu_;
    GpuTraits traits_;
    std::unique_ptr<Pipelines> pipelines_;
    PinnedMemory pinned_;
    WeightAllocator weights_;
    std::unique_ptr<Stream> uploads_;
};

Result<int> count_devices() {
    SKIFF_TRY(physical_devices());
    return static_cast<int>(physical_devices()->size());
}

// Starting Vulkan loads every installed driver, which is slow. Without any of these files none would find a GPU.
bool may_have_gpu() {
#ifdef __linux__
    constexpr std::array files = {"/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/kgsl-3d0", "/dev/mali0"};
    return std::ranges::any_of(files, [](const char* file) { return access(file, F_OK) == 0; });
#else
    return true;
#endif
}

bool is_software(int index) {
    if (!may_have_gpu()) return true;
    if (!physical_devices()) return false;
    VkPhysicalDeviceProperties properties;
    vk.GetPhysicalDeviceProperties((*physical_devices())[index], &properties);
    return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}

Result<std::unique_ptr<Device>> open_gpu(int index, const DeviceOptions& options) {
    VkPhysicalDevice physical = (*physical_devices())[index];
    SKIFF_ASSIGN(Capabilities capabilities, capabilities_of(physical));
    capabilities.traits.reference_attention = options.reference_attention;
    capabilities.traits.plain_weights = options.reference_kernels;
    SKIFF_ASSIGN(auto gpu, Gpu::open(physical, std::move(capabilities)));
    SKIFF_ASSIGN(auto pipelines, Pipelines::create(*gpu));
    return std::make_unique<VulkanDevice>(std::move(gpu), std::move(pipelines));
}

}  // namespace
}  // namespace vulkan

Backend vulkan_backend() { return {"vulkan", 50, vulkan::count_devices, vulkan::open_gpu, vulkan::is_software}; }

}  // namespace skiff
