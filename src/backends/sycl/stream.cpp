#include "backends/sycl/stream.h"

#include "base/strings.h"
#include "kernels/program.h"

namespace skiff::sycl {
namespace {

using sycl_plugin::Queue;

std::byte* address_of(BufferRef place) {
    return place.buffer ? static_cast<GpuBuffer*>(place.buffer)->address + place.offset : nullptr;
}

Result<std::unique_ptr<Queue>> create_queue(sycl_plugin::Context& context, bool keeps_times) {
    Queue* queue = nullptr;
    SKIFF_TRY(check(context.create_queue(keeps_times, &queue), "creating a queue"));
    return std::unique_ptr<Queue>(queue);
}

class SubmittedPlan : public Plan {
public:
    explicit SubmittedPlan(Schedule schedule) : Plan(std::move(schedule)), launches_(this->schedule().steps.size()) {}

    void add(size_t step, const sycl_plugin::Kernel* kernel, PortableLaunch launch) {
        const auto [x, y, z] = launch.workgroups;
        launches_[step].push_back({{kernel, {x, y, z}, static_cast<uint32_t>(launch.program->workgroup_size)},
                                   std::move(launch.arguments),
                                   "starting kernel " + launch.program->name});
    }

    // `seconds` is null, or has an entry for each step.
    Status submit(Queue& queue, const Bindings& bindings, double* seconds = nullptr) {
        for (size_t step = 0; step < launches_.size(); step++) {
            for (auto& [dispatch, arguments, doing] : launches_[step]) {
                addresses_.clear();
                for (const Argument& argument : arguments)
                    addresses_.push_back(
                        address_of(locate(argument, schedule().steps[step], schedule().bounds, bindings).place));
                dispatch.buffers = addresses_.data();
                dispatch.buffer_count = addresses_.size();
                SKIFF_TRY(check(queue.launch(dispatch, seconds ? seconds + step : nullptr), doing));
            }
        }
        return {};
    }

private:
    struct Launch {
        sycl_plugin::Dispatch dispatch;
        std::vector<Argument> arguments;
        std::string doing;  // for errors
    };
    std::vector<std::vector<Launch>> launches_;  // by step
    std::vector<std::byte*> addresses_;
};

class QueueStream : public Stream {
public:
    QueueStream(sycl_plugin::Context& context, std::unique_ptr<Queue> queue)
        : context_(context), queue_(std::move(queue)) {}
    ~QueueStream() override { queue_->finish(); }

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        return move_bytes(address_of(destination), source.data(), source.size());
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        return move_bytes(destination.data(), address_of(source), destination.size());
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        return move_bytes(address_of(destination), address_of(source), bytes);
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        if (!failure_ || bytes == 0) return failure_;
        return failure_ = check(queue_->fill(address_of(destination), value, bytes), "filling memory");
    }

    Status launch(Plan& plan, const Bindings& bindings) override {
        SKIFF_TRY(failure_);
        return failure_ = static_cast<SubmittedPlan&>(plan).submit(*queue_, bindings);
    }

    // A queue that keeps times is slower, so this has one of its own.
    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        SKIFF_TRY(finish());
        SKIFF_ASSIGN(const auto queue, create_queue(context_, true));
        std::vector<double> seconds(plan.schedule().steps.size());
        const Status submitted = static_cast<SubmittedPlan&>(plan).submit(*queue, bindings, seconds.data());
        SKIFF_TRY(failure_ = check(queue->finish(), "running kernels"));
        SKIFF_TRY(failure_ = submitted);
        return seconds;
    }

    Status finish() override {
        const Status finished = check(queue_->finish(), "running kernels");
        SKIFF_TRY(failure_);
        return failure_ = finished;
    }

private:
    Status move_bytes(void* destination, const void* source, size_t bytes) {
        if (!failure_ || bytes == 0) return failure_;
        return failure_ = check(queue_->copy(destination, source, bytes), "moving data");
    }

    sycl_plugin::Context& context_;
    std::unique_ptr<Queue> queue_;
    Status failure_;  // once work has been lost, nothing later can be trusted
};

}  // namespace

Status check(sycl_plugin::Failure failure, std::string_view doing) {
    if (!failure) return {};
    return fail("SYCL failed while {}: {}", doing, printable(failure, 600));
}

Result<std::unique_ptr<Plan>> make_plan(Schedule schedule, const KernelOf& kernel_of, const FindKernel& find) {
    auto plan = std::make_unique<SubmittedPlan>(std::move(schedule));
    SKIFF_TRY(for_each_launch(plan->schedule(), kernel_of, [&](size_t step, PortableLaunch launch) -> Status {
        SKIFF_ASSIGN(const sycl_plugin::Kernel* kernel, find(*launch.program));
        plan->add(step, kernel, std::move(launch));
        return {};
    }));
    return plan;
}

Result<std::unique_ptr<Stream>> make_stream(sycl_plugin::Context& context) {
    SKIFF_ASSIGN(auto queue, create_queue(context, false));
    return std::make_unique<QueueStream>(context, std::move(queue));
}

}  // namespace skiff::sycl
