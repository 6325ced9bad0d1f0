#include <algorithm>

#include "backends/vulkan/plan.h"
#include "backends/vulkan/stream.h"
#include "device/registry.h"
#include "kernels/portable_device.h"

namespace skiff {
namespace vulkan {
namespace {

class VulkanDevice : public PortableDevice {
public:
    VulkanDevice(std::unique_ptr<Gpu> gpu, std::unique_ptr<Pipelines> pipelines)
        : PortableDevice(gpu->capabilities().traits), gpu_(std::move(gpu)), pipelines_(std::move(pipelines)) {}

    std::string description() const override {
        const Capabilities& capabilities = gpu_->capabilities();
        return fmt::format("{} ({}subgroups of {}{}{}; {})", gpu_->name(),
                           capabilities.is_software() ? "software, " : "", traits().subgroup_size,
                           capabilities.spirv.native.integer_dot ? ", integer dot" : "",
                           traits().matrix_tiles ? ", matrices" : "", capabilities.driver);
    }
    int64_t free_memory() const override { return gpu_->free_memory(); }

    Result<double> measure_read_bandwidth() override {
        return time_reading(gpu_->capabilities().largest_allocation, gpu_->capabilities().is_software());
    }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return erased(allocate_buffer(*gpu_, bytes)); }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override { return erased(reserve_buffer(*gpu_, bytes)); }
    Result<std::unique_ptr<HostBuffer>> allocate_host(int64_t bytes) override { return pinned_.allocate(*gpu_, bytes); }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        if (!uploads_) {
            SKIFF_ASSIGN(uploads_, create_stream());
        }
        SKIFF_ASSIGN(auto buffer, weights_.allocate(*gpu_, bytes_for(type, {})));
        SKIFF_TRY(upload_portable(*uploads_, {buffer.get()}, type, source.bytes));
        source.release();
        return buffer;
    }

    Result<std::unique_ptr<Stream>> create_stream() override { return make_stream(*gpu_, pinned_); }

private:
    template <class Base = Buffer, class Derived>
    static Result<std::unique_ptr<Base>> erased(Result<std::unique_ptr<Derived>> made) {
        SKIFF_TRY(made);
        return *std::move(made);
    }

    Result<std::unique_ptr<Plan>> compile(Schedule schedule, const KernelOf& kernel_of) override {
        return erased<Plan>(RecordedPlan::create(*gpu_, *pipelines_, std::move(schedule), kernel_of));
    }

    std::unique_ptr<Gpu> gpu_;
    std::unique_ptr<Pipelines> pipelines_;
    PinnedMemory pinned_;
    WeightAllocator weights_;
    std::unique_ptr<Stream> uploads_;
};

Result<int> count_devices() {
    SKIFF_TRY(physical_devices());
    return static_cast<int>(physical_devices()->size());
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
    capabilities.traits = with_options(capabilities.traits, options);
    SKIFF_ASSIGN(auto gpu, Gpu::open(physical, std::move(capabilities)));
    SKIFF_ASSIGN(auto pipelines, Pipelines::create(*gpu));
    return std::make_unique<VulkanDevice>(std::move(gpu), std::move(pipelines));
}

}  // namespace
}  // namespace vulkan

Backend vulkan_backend() { return {"vulkan", 50, vulkan::count_devices, vulkan::open_gpu, vulkan::is_software}; }

}  // namespace skiff
