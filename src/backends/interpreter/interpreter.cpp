#include "backends/interpreter/interpreter.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <new>

#include "base/numeric.h"
#include "base/strings.h"
#include "kernels/interpret.h"
#include "kernels/portable_device.h"

namespace skiff {
namespace {

constexpr int largest_workgroup = 1024;
constexpr std::byte poison{0xff};  // NaN in every float format, so that a read of unwritten memory shows
constexpr int64_t most_poisoned_bytes = 256 << 20;  // more stays untouched, and takes no memory until it is used

class InterpreterBuffer : public Buffer {
public:
    explicit InterpreterBuffer(int64_t size) : data_(new(std::nothrow) std::byte[size]), size_(size) {}
    bool exists() const { return data_ != nullptr; }

    Status commit(int64_t bytes) override {
        if (bytes > size_) return fail("cannot commit {} bytes of a buffer of {}", bytes, size_);
        const int64_t end = std::max(committed_, round_up(bytes, tensor_alignment));
        if (end - committed_ <= most_poisoned_bytes) std::fill(data_.get() + committed_, data_.get() + end, poison);
        committed_ = end;
        return {};
    }

    // As much of `bytes` as is committed.
    static std::span<std::byte> at_most(BufferRef place, int64_t bytes) {
        const auto* buffer = static_cast<InterpreterBuffer*>(place.buffer);
        if (!buffer || place.offset < 0 || place.offset > buffer->committed_) return {};
        return {buffer->data_.get() + place.offset,
                static_cast<size_t>(std::min(bytes, buffer->committed_ - place.offset))};
    }

    static Result<std::span<std::byte>> exactly(BufferRef place, int64_t bytes) {
        const std::span<std::byte> found = at_most(place, bytes);
        if (std::ssize(found) != bytes) return fail("{} bytes at {} lie outside their buffer", bytes, place.offset);
        return found;
    }

private:
    std::unique_ptr<std::byte[]> data_;
    int64_t size_, committed_ = 0;
};

class InterpreterPlan : public Plan {
public:
    InterpreterPlan(Schedule steps, std::vector<PortableKernel> kernels, const GpuTraits& gpu)
        : Plan(std::move(steps)), gpu_(gpu), kernels_(std::move(kernels)) {}

    Status run_step(size_t index, const Bindings& bindings) const {
        for (const PortableLaunch& launch : kernels_[index].launches) {
            SKIFF_TRY(check_fit(*launch.program, "the interpreter", gpu_.workgroup_memory_bytes, largest_workgroup));
            std::vector<std::span<std::byte>> buffers;
            for (const Argument& argument : launch.arguments) {
                auto [place, bytes] = locate(argument, schedule().steps[index], schedule().bounds, bindings);
                // Of several parts of the scratch, each ends where the next begins.
                for (const Argument& other : launch.arguments)
                    if (argument.source == Argument::scratch && other.source == Argument::scratch &&
                        other.offset > argument.offset)
                        bytes = std::min(bytes, other.offset - argument.offset);
                if ((place.offset - argument.offset) % 16 != 0)
                    return fail("a tensor at offset {} is misaligned", place.offset);
                // Kernels are held to their tensors, not to the buffers that these lie in.
                buffers.push_back(InterpreterBuffer::at_most(place, bytes));
            }
            SKIFF_TRY(kl::interpret(*launch.program, launch.workgroups, buffers));
        }
        return {};
    }

private:
    GpuTraits gpu_;
    std::vector<PortableKernel> kernels_;
};

// Everything happens at once, in the call.
class InterpreterStream : public Stream {
public:
    Status write(BufferRef destination, std::span<const std::byte> source) override {
        SKIFF_ASSIGN(const auto bytes, InterpreterBuffer::exactly(destination, std::ssize(source)));
        std::ranges::copy(source, bytes.begin());
        return {};
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        SKIFF_ASSIGN(const auto bytes, InterpreterBuffer::exactly(source, std::ssize(destination)));
        std::ranges::copy(bytes, destination.begin());
        return {};
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        SKIFF_ASSIGN(const auto from, InterpreterBuffer::exactly(source, bytes));
        return write(destination, from);
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        SKIFF_ASSIGN(const auto to, InterpreterBuffer::exactly(destination, bytes));
        std::ranges::fill(to, value);
        return {};
    }
    Status launch(Plan& plan, const Bindings& bindings) override {
        SKIFF_TRY(profile(plan, bindings));
        return {};
    }
    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        using Clock = std::chrono::steady_clock;
        std::vector<double> seconds;
        for (size_t step = 0; step < plan.schedule().steps.size(); step++) {
            const Clock::time_point start = Clock::now();
            SKIFF_TRY(static_cast<InterpreterPlan&>(plan).run_step(step, bindings));
            seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
        }
        return seconds;
    }
    Status finish() override { return {}; }
};

class InterpreterDevice : public PortableDevice {
public:
    using PortableDevice::PortableDevice;

    std::string description() const override {
        return fmt::format("GPU kernel interpreter (subgroups of {})", traits().subgroup_size);
    }
    int64_t free_memory() const override { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }
    Result<double> measure_read_bandwidth() override {
        return fail("the interpreter has no memory bandwidth to measure");
    }

    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override {
        if (bytes >= 0 && bytes <= free_memory()) {
            auto buffer = std::make_unique<InterpreterBuffer>(round_up(bytes, tensor_alignment));
            if (buffer->exists()) return buffer;
        }
        return fail("out of memory: cannot allocate {}", format_bytes(bytes));
    }
    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override {
        SKIFF_ASSIGN(auto buffer, reserve(bytes));
        SKIFF_TRY(buffer->commit(bytes));
        return buffer;
    }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        SKIFF_ASSIGN(auto buffer, allocate(bytes_for(type, {})));
        InterpreterStream stream;
        SKIFF_TRY(upload_portable(stream, {buffer.get()}, type, source.bytes));
        source.release();
        return buffer;
    }

    Result<std::unique_ptr<Stream>> create_stream() override { return std::make_unique<InterpreterStream>(); }

private:
    Result<std::unique_ptr<Plan>> compile(Schedule schedule, const KernelOf& kernel_of) override {
        std::vector<PortableKernel> kernels(schedule.steps.size());
        for (size_t i = 0; i < kernels.size(); i++) {
            SKIFF_ASSIGN(kernels[i], kernel_of(schedule.steps[i]));
        }
        return std::make_unique<InterpreterPlan>(std::move(schedule), std::move(kernels), traits());
    }
};

// Like an NVIDIA GPU, but with so few compute units that attention splits in two or four.
Result<std::unique_ptr<Device>> open_interpreter(int /*index*/, const DeviceOptions& options) {
    return make_interpreter(
        with_options({.subgroup_size = 32, .compute_units = 1, .workgroup_memory_bytes = 48 << 10}, options));
}

}  // namespace

Backend interpreter_backend() {
    return {"interpreter", -1, []() -> Result<int> { return 1; }, open_interpreter, [](int) { return true; }};
}

std::unique_ptr<Device> make_interpreter(const GpuTraits& gpu) { return std::make_unique<InterpreterDevice>(gpu); }

}  // namespace skiff
