#include <algorithm>

#include "backends/cuda/layouts.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/nvidia_gpu.h"
#include "backends/cuda/page_transfer.h"
#include "backends/cuda/select.h"
#include "backends/cuda/stream.h"
#include "backends/cuda/uploader.h"
#include "device/matrix_copier.h"
#include "device/registry.h"

namespace skiff {
namespace cuda {
namespace {

Result<double> read_bandwidth(Gpu& gpu) {
    constexpr int64_t block_bytes = 32 << 10, repeats = 8;
    const int64_t bytes = std::min<int64_t>(2ll << 30, gpu.free_memory() / 2) / block_bytes * block_bytes;
    SKIFF_ASSIGN(const std::unique_ptr<Buffer> data, allocate_buffer(gpu, bytes));
    Launch launch = Source().launch("read_memory", 512);
    launch.blocks[0] = bytes / block_bytes;
    launch.may_start_early = false;
    SKIFF_ASSIGN(const std::vector<Handle> function, gpu.functions(std::span(&launch, 1)));

    const Driver& cuda = gpu.enter();
    SKIFF_ASSIGN(const Owned stream, create_stream(cuda));
    SKIFF_ASSIGN(const Owned begin, create_event(cuda));
    SKIFF_ASSIGN(const Owned end, create_event(cuda));
    constexpr std::string_view doing = "measuring bandwidth";
    SKIFF_TRY(cuda.check(cuda.fill(address_of({data.get()}), 0x9e, bytes, stream.get()), doing));
    for (int64_t pass = -1; pass < repeats; pass++) {
        if (pass == 0) SKIFF_TRY(cuda.check(cuda.record_event(begin.get(), stream.get(), 0), doing));
        SKIFF_TRY(gpu.start(function[0], launch, {address_of({data.get()})}, stream.get(), false));
    }
    SKIFF_TRY(cuda.check(cuda.record_event(end.get(), stream.get(), 0), doing));
    SKIFF_TRY(cuda.check(cuda.finish_stream(stream.get()), doing));
    float milliseconds = 0;
    SKIFF_TRY(cuda.check(cuda.elapsed_milliseconds(&milliseconds, begin.get(), end.get()), doing));
    return static_cast<double>(bytes * repeats) / (milliseconds * 1e-3);
}

class CudaDevice : public Device, public Joinable, public MatrixCopier {
public:
    explicit CudaDevice(std::unique_ptr<NvidiaGpu> gpu) : gpu_(std::move(gpu)), tiles_(*gpu_) {}

    std::string description() const override {
        const Target& target = gpu_->target();
        const std::string forced =
            target.features == target.architecture ? "" : fmt::format(", as sm_{}", target.features);
        return fmt::format("{} (sm_{}{})", gpu_->name(), target.architecture, forced);
    }
    int64_t free_memory() const override { return gpu_->free_memory(); }
    MemoryOverhead memory_overhead() const override { return {gpu_->reserve_unit(), Uploader::plain_rows_bytes}; }
    Result<double> measure_read_bandwidth() override { return read_bandwidth(*gpu_); }
    int64_t preferred_micro_batch() const override { return 2048; }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return allocate_buffer(*gpu_, bytes); }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override { return reserve_buffer(*gpu_, bytes); }
    Result<std::unique_ptr<HostBuffer>> allocate_host(int64_t bytes) override { return allocate_pinned(*gpu_, bytes); }

    Layout layout_for(const TensorType& type, Use use) const override {
        return choose_layout(type, use, gpu_->target());
    }
    int64_t bytes_for(const TensorType& type, const Bounds& bounds) const override {
        return type.layout == Layout::plain ? Device::bytes_for(type, bounds) : layout_bytes(type);
    }
    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        if (!uploader_) {
            SKIFF_ASSIGN(uploader_, Uploader::create(*gpu_));
        }
        return uploader_->load(type, source);
    }
    Status copy_matrices(Stream& stream, const MatrixRef& to, const MatrixRef& from, int64_t count) override {
        // Hot experts are fewer than streamed ones, and may alone be few enough for tiles.
        if (to.type.layout == Layout::plain && from.type.layout != Layout::plain)
            return fail("{} has too many rows to be streamed: use --no-op-offload", to_string(to.type));
        if (to.type.layout == Layout::plain) return MatrixCopier::copy_matrices(stream, to, from, count);
        const int64_t rows = to.type.size(1);
        const auto tiled = [rows](const MatrixRef& place) {
            return TileCopier::Rows{address_of(place.stack), WeightTiles(place.type), place.index * rows};
        };
        if (from.type.layout != Layout::plain)
            return tiles_.copy(handle_of(stream), tiled(to), tiled(from), count * rows);
        const int64_t plain_bytes = stored_bytes(from.type.format, from.type.inner_elements());
        return tiles_.repack(handle_of(stream), tiled(to), address_of(from.stack + from.index * plain_bytes),
                             count * rows);
    }

    void export_page(const TensorType& type, const std::byte* page, std::byte* plain) const override {
        if (type.layout == Layout::plain) return Device::export_page(type, page, plain);
        page_to_plain(type, page, plain);
    }
    void import_page(const TensorType& type, const std::byte* plain, std::byte* page) const override {
        if (type.layout == Layout::plain) return Device::import_page(type, plain, page);
        page_from_plain(type, plain, page);
    }

    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        return select_kernel(node, bounds, gpu_->target());
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        const Bounds bounds = schedule.bounds;
        return make_plan(*gpu_, std::move(schedule),
                         [&](const Step& step) { return launches_of(step, bounds, gpu_->target()); });
    }
    Result<std::unique_ptr<Stream>> create_stream() override { return make_stream(*gpu_); }

    Status can_join(std::span<Device* const> devices) const override {
        for (const Device* device : devices)
            if (!dynamic_cast<const CudaDevice*>(device)) return fail("NCCL does not reach {}", device->description());
        return load_nccl();
    }
    Result<std::unique_ptr<Collective>> join(std::span<Device* const> devices) override {
        std::vector<int> gpus;
        for (const Device* device : devices) gpus.push_back(static_cast<const CudaDevice*>(device)->gpu_->index());
        return join_with_nccl(gpus);
    }

private:
    std::unique_ptr<NvidiaGpu> gpu_;
    TileCopier tiles_;
    std::unique_ptr<Uploader> uploader_;
};

Result<int> count_devices() {
    SKIFF_TRY(load_driver());
    int count = 0;
    SKIFF_TRY(driver().check(driver().device_count(&count), "counting GPUs"));
    if (count == 0) return fail("the NVIDIA driver finds no GPU");
    return count;
}

Result<std::unique_ptr<Device>> open_gpu(int index, const DeviceOptions& options) {
    SKIFF_ASSIGN(std::unique_ptr<NvidiaGpu> gpu, NvidiaGpu::open(index, options));
    return std::make_unique<CudaDevice>(std::move(gpu));
}

}  // namespace
}  // namespace cuda

Backend cuda_backend() {
    return {.name = "cuda",
            .priority = 100,
            .count_devices = cuda::count_devices,
            .open = cuda::open_gpu,
            .can_be_deterministic = true};
}

}  // namespace skiff
