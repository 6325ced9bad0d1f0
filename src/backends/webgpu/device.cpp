#include "backends/webgpu/device.h"

#include <algorithm>
#include <chrono>

#include "backends/webgpu/plan.h"
#include "backends/webgpu/transfers.h"

namespace skiff {
namespace webgpu {
namespace {

// All streams share the device's one queue.
class QueueStream : public Stream {
public:
    explicit QueueStream(Heap& heap) : gpu_(heap.gpu), transfers_(heap) {}

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        return transfers_.write(destination, source);
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        return transfers_.read(destination, source);
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        return transfers_.copy(destination, source, bytes);
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        return transfers_.fill(destination, value, bytes);
    }
    Status finish() override { return transfers_.wait(); }

    // In batches, so that the device works on the first while the others are encoded.
    Status launch(Plan& plan, const Bindings& bindings) override {
        constexpr size_t batch_steps = 32;
        auto& bound = static_cast<BoundPlan&>(plan);
        SKIFF_TRY(bound.bind(bindings));
        for (size_t step = 0; step < plan.schedule().steps.size(); step += batch_steps)
            SKIFF_TRY(gpu_.run(bound.dispatches(step, step + batch_steps)));
        return {};
    }

    // By the host's clock, so each time includes a submission and a wait.
    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        auto& bound = static_cast<BoundPlan&>(plan);
        SKIFF_TRY(bound.bind(bindings));
        SKIFF_TRY(finish());
        std::vector<double> seconds;
        for (size_t step = 0; step < plan.schedule().steps.size(); step++) {
            const auto start = std::chrono::steady_clock::now();
            SKIFF_TRY(gpu_.run(bound.dispatches(step, step + 1)));
            SKIFF_TRY(finish());
            seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
        }
        return seconds;
    }

private:
    Gpu& gpu_;
    Transfers transfers_;
};

class WebGpuDevice : public PortableDevice {
public:
    WebGpuDevice(std::unique_ptr<Gpu> gpu, const GpuTraits& traits)
        : PortableDevice(traits), gpu_(std::move(gpu)), heap_(*gpu_), pipelines_(heap_) {}

    std::string description() const override {
        const Adapter& adapter = gpu_->adapter;
        return fmt::format("{} ({}subgroups of {}; {})", adapter.name, is_software() ? "software, " : "",
                           traits().subgroup_size, adapter.driver);
    }
    int64_t free_memory() const override { return heap_.free_bytes(); }
    Result<double> measure_read_bandwidth() override { return time_reading(2 * heap_.piece_bytes, is_software()); }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override {
        SKIFF_ASSIGN(auto buffer, PiecedBuffer::allocate(heap_, bytes));
        return buffer;
    }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override {
        SKIFF_ASSIGN(auto buffer, PiecedBuffer::reserve(heap_, bytes));
        return buffer;
    }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        SKIFF_TRY(check_reach(heap_, bytes_for(type, {})));
        SKIFF_ASSIGN(auto buffer, allocate(bytes_for(type, {})));
        QueueStream stream(heap_);
        SKIFF_TRY(upload_portable(stream, {buffer.get()}, type, source.bytes));
        source.release();
        return buffer;
    }

    Result<std::unique_ptr<Stream>> create_stream() override { return std::make_unique<QueueStream>(heap_); }

private:
    bool is_software() const { return gpu_->adapter.kind == Adapter::software; }

    Result<std::unique_ptr<Plan>> compile(Schedule schedule, const KernelOf& kernel_of) override {
        return BoundPlan::create(heap_, pipelines_, std::move(schedule), kernel_of);
    }

    std::unique_ptr<Gpu> gpu_;
    Heap heap_;
    Pipelines pipelines_;
};

Status leave_out_unwanted(Adapter& adapter) {
    SKIFF_ASSIGN(const auto without, unwanted_features("SKIFF_WEBGPU_WITHOUT", {"dot", "subgroups"}));
    if (without.contains("subgroups")) adapter.least_subgroup_size = 1;
    if (without.contains("dot")) adapter.features.native.integer_dot = false;
    return {};
}

// WebGPU promises neither a subgroup's size nor which invocations form it, so a kernel is asked.
Result<int> find_subgroup_size(Gpu& gpu) {
    constexpr int widest = 32;  // all kernels suit it, and none gains from more
    if (gpu.adapter.least_subgroup_size == 1) return 1;
    std::array<int32_t, wgsl_probe_size> sizes;
    SKIFF_ASSIGN(const Owned buffer, gpu.create_buffer(sizeof sizes));
    const std::array<Range, 1> ranges = {{{buffer.get(), 0, sizeof sizes}}};
    SKIFF_ASSIGN(const Owned pipeline, gpu.compile(print_wgsl_subgroup_probe(gpu.adapter.features),
                                                   std::array<WgslBinding, 1>{{{WgslBinding::write}}}));
    SKIFF_ASSIGN(const Owned group, gpu.bind(*pipeline, ranges));
    SKIFF_TRY(gpu.run(std::array<Dispatch, 1>{{{pipeline.get(), group.get(), {1, 1, 1}}}}));
    SKIFF_TRY(gpu.read(std::as_writable_bytes(std::span(sizes)).data(), ranges[0]));
    const int size = std::clamp(std::ranges::min(sizes), 1, std::min(gpu.adapter.least_subgroup_size, widest));
    if (size != std::ranges::max(sizes)) gpu.adapter.features.exact_subgroups = false;
    return size;
}

Result<int> count_devices() {
    SKIFF_TRY(adapters());
    return static_cast<int>(adapters()->size());
}

bool imitates_gpu(int index) {
    return !may_have_gpu() || (adapters() && (*adapters())[index].kind == Adapter::software);
}

Result<std::unique_ptr<Device>> open_gpu(int index, const DeviceOptions& options) {
    SKIFF_ASSIGN(auto gpu, open_adapter(index));
    return make_device(std::move(gpu), options);
}

}  // namespace

Result<std::unique_ptr<Device>> make_device(std::unique_ptr<Gpu> gpu, const DeviceOptions& options) {
    SKIFF_TRY(leave_out_unwanted(gpu->adapter));
    const Result<int> subgroup_size = find_subgroup_size(*gpu);
    if (!subgroup_size) return subgroup_size.error().within("trying subgroups");
    // WebGPU does not count compute units. They size grids, so a guess costs some speed at most.
    const Adapter::Kind kind = gpu->adapter.kind;
    const GpuTraits traits = {
        .subgroup_size = *subgroup_size,
        .compute_units = kind == Adapter::software   ? 2
                         : kind == Adapter::discrete ? 64
                                                     : 12,
        .workgroup_memory_bytes = gpu->adapter.workgroup_memory_bytes - wgsl_workgroup_memory_bytes,
        .matrix_tiles = false};
    return std::make_unique<WebGpuDevice>(std::move(gpu), with_options(traits, options));
}

}  // namespace webgpu

Backend webgpu_backend() { return {"webgpu", 40, webgpu::count_devices, webgpu::open_gpu, webgpu::imitates_gpu}; }

}  // namespace skiff
