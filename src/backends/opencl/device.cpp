#include <algorithm>
#include <atomic>

#include "backends/opencl/plan.h"
#include "base/host.h"
#include "base/numeric.h"
#include "base/strings.h"

namespace skiff {
namespace opencl {
namespace {

class CountedBuffer : public GpuBuffer {
public:
    CountedBuffer(std::atomic<int64_t>& total, int64_t bytes) : total_(total), bytes_(bytes) { total_ += bytes_; }
    ~CountedBuffer() override { total_ -= bytes_; }

private:
    std::atomic<int64_t>& total_;
    int64_t bytes_;
};

class QueueStream : public Stream {
public:
    using MakeQueue = std::function<Result<Owned<cl_command_queue>>(cl_command_queue_properties)>;

    QueueStream(Owned<cl_command_queue> queue, MakeQueue make_queue)
        : queue_(std::move(queue)), make_queue_(std::move(make_queue)) {}
    ~QueueStream() override { cl.Finish(queue_.get()); }

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        return transfer(std::ssize(source), cl.EnqueueWriteBuffer, memory_of(destination), CL_FALSE, destination.offset,
                        source.size(), source.data());
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        return transfer(std::ssize(destination), cl.EnqueueReadBuffer, memory_of(source), CL_FALSE, source.offset,
                        destination.size(), destination.data());
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        return transfer(bytes, cl.EnqueueCopyBuffer, memory_of(source), memory_of(destination), source.offset,
                        destination.offset, bytes);
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        // NVIDIA's driver fills very slowly, so copies double a small start.
        int64_t done = std::min<int64_t>(bytes, 4096);
        SKIFF_TRY(transfer(done, cl.EnqueueFillBuffer, memory_of(destination), &value, 1, destination.offset, done));
        for (; done < bytes; done *= 2) SKIFF_TRY(copy(destination + done, destination, std::min(done, bytes - done)));
        return {};
    }

    Status launch(Plan& plan, const Bindings& bindings) override {
        SKIFF_TRY(failure_);
        return failure_ = static_cast<QueuedPlan&>(plan).enqueue(queue_.get(), bindings);
    }

    // A queue that keeps times is slower, so this has one of its own.
    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        SKIFF_TRY(finish());
        SKIFF_ASSIGN(const auto queue, make_queue_(CL_QUEUE_PROFILING_ENABLE));
        QueuedPlan::Events events;
        const Status started = static_cast<QueuedPlan&>(plan).enqueue(queue.get(), bindings, &events);
        SKIFF_TRY(failure_ = check(cl.Finish(queue.get()), "running kernels"));
        SKIFF_TRY(failure_ = started);
        std::vector<double> seconds;
        for (const auto& step : events) {
            cl_ulong start = 0, end = 0;
            SKIFF_TRY(read_time(step.front().get(), CL_PROFILING_COMMAND_START, start));
            SKIFF_TRY(read_time(step.back().get(), CL_PROFILING_COMMAND_END, end));
            seconds.push_back((end - start) * 1e-9);
        }
        return seconds;
    }

    Status finish() override {
        const Status finished = check(cl.Finish(queue_.get()), "running kernels");
        SKIFF_TRY(failure_);
        return failure_ = finished;
    }

private:
    static Status read_time(cl_event event, cl_profiling_info moment, cl_ulong& nanoseconds) {
        return check(cl.GetEventProfilingInfo(event, moment, sizeof nanoseconds, &nanoseconds, nullptr),
                     "timing steps");
    }

    template <class Enqueue, class... Arguments>
    Status transfer(int64_t bytes, Enqueue enqueue, Arguments... arguments) {
        if (!failure_ || bytes == 0) return failure_;
        return failure_ = check(enqueue(queue_.get(), arguments..., 0, nullptr, nullptr), "moving data");
    }

    Owned<cl_command_queue> queue_;
    MakeQueue make_queue_;
    Status failure_;  // once work has been lost, nothing later can be trusted
};

class OpenClDevice : public PortableDevice {
public:
    OpenClDevice(Capabilities capabilities, Owned<cl_context> context)
        : PortableDevice(capabilities.traits),
          capabilities_(std::move(capabilities)),
          context_(std::move(context)),
          programs_(capabilities_, context_.get()) {}

    std::string description() const override {
        return fmt::format("{} ({}subgroups of {}; driver {})", capabilities_.name,
                           is_software(capabilities_.device) ? "software, " : "", traits().subgroup_size,
                           capabilities_.driver);
    }
    // OpenCL does not say what other programs use.
    int64_t free_memory() const override {
        const int64_t unused = capabilities_.memory_bytes - allocated_bytes_;
        return is_software(capabilities_.device) ? std::min(unused, available_memory()) : unused;
    }
    Result<double> measure_read_bandwidth() override {
        return time_reading(capabilities_.largest_allocation, is_software(capabilities_.device));
    }

    // Drivers give memory only at its first use, so the limits are checked here.
    Result<std::unique_ptr<Buffer>> allocate(int64_t wanted) override {
        if (wanted > capabilities_.largest_allocation)
            return fail("out of memory on {}: {} are needed in one piece, and its driver gives at most {}",
                        capabilities_.name, format_bytes(wanted), format_bytes(capabilities_.largest_allocation));
        const int64_t bytes = round_up(std::max<int64_t>(wanted, 1), tensor_alignment);
        if (const int64_t free = free_memory(); bytes > free)
            return fail("out of memory on {}: {} more are needed, and {} are free", capabilities_.name,
                        format_bytes(bytes), format_bytes(free));
        auto buffer = std::make_unique<CountedBuffer>(allocated_bytes_, bytes);
        SKIFF_ASSIGN(buffer->memory, create("allocating " + format_bytes(bytes), cl.ReleaseMemObject, cl.CreateBuffer,
                                            context_.get(), CL_MEM_READ_WRITE, bytes, nullptr));
        return buffer;
    }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        SKIFF_ASSIGN(auto buffer, allocate(bytes_for(type, {})));
        SKIFF_ASSIGN(const auto stream, create_stream());
        SKIFF_TRY(upload_portable(*stream, {buffer.get()}, type, source.bytes));
        source.release();
        return buffer;
    }

    Result<std::unique_ptr<Stream>> create_stream() override {
        const auto make_queue = [this](cl_command_queue_properties properties) {
            return create("creating a queue", cl.ReleaseCommandQueue, cl.CreateCommandQueue, context_.get(),
                          capabilities_.device, properties);
        };
        SKIFF_ASSIGN(auto queue, make_queue(0));
        return std::make_unique<QueueStream>(std::move(queue), make_queue);
    }

private:
    Result<std::unique_ptr<Plan>> compile(Schedule schedule, const KernelOf& kernel_of) override {
        return QueuedPlan::create(programs_, std::move(schedule), kernel_of);
    }

    Capabilities capabilities_;
    Owned<cl_context> context_;
    Programs programs_;
    std::atomic<int64_t> allocated_bytes_ = 0;
};

Result<int> count_devices() {
    SKIFF_TRY(all_devices());
    return static_cast<int>(all_devices()->size());
}

bool imitates_gpu(int index) { return !may_have_gpu() || (all_devices() && is_software((*all_devices())[index])); }

Result<std::unique_ptr<Device>> open_gpu(int index, const DeviceOptions& options) {
    SKIFF_ASSIGN(Capabilities capabilities, capabilities_of((*all_devices())[index]));
    capabilities.traits = with_options(capabilities.traits, options);
    SKIFF_ASSIGN(auto context, create("opening " + capabilities.name, cl.ReleaseContext, cl.CreateContext, nullptr, 1,
                                      &capabilities.device, nullptr, nullptr));
    return std::make_unique<OpenClDevice>(std::move(capabilities), std::move(context));
}

}  // namespace
}  // namespace opencl

Backend opencl_backend() { return {"opencl", 30, opencl::count_devices, opencl::open_gpu, opencl::imitates_gpu}; }

}  // namespace skiff
