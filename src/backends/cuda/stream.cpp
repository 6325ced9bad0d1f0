#include "backends/cuda/stream.h"

#include <algorithm>

#include "backends/cuda/memory.h"
#include "device/launch_timer.h"

namespace skiff::cuda {
namespace {

uint64_t resolve(const Parameter& parameter, const Step& step, const Bindings& bindings) {
    const auto* argument = std::get_if<Argument>(&parameter);
    if (!argument) return std::get<uint64_t>(parameter);
    switch (argument->source) {
        case Argument::input: return address_of(step.inputs[argument->index].resolve(bindings) + argument->offset);
        case Argument::output: return address_of(step.outputs[argument->index].resolve(bindings) + argument->offset);
        case Argument::scratch: return address_of(step.scratch.resolve(bindings) + argument->offset);
        case Argument::counts: break;
    }
    return address_of(bindings.counts + argument->offset);
}

bool starts_early(const Launch& launch, const Step& step) {
    return launch.may_start_early && std::ranges::all_of(launch.read_early, [&](int slot) {
               return step.inputs[slot].space == Location::input || step.inputs[slot].space == Location::absent;
           });
}

// Records what `enqueue` puts on the stream, instead of running it.
Result<Owned> record(const Driver& cuda, Handle stream, const std::function<Status()>& enqueue) {
    constexpr int other_threads_go_on = 1;
    SKIFF_TRY(cuda.check(cuda.begin_capture(stream, other_threads_go_on), "recording a plan"));
    const Status enqueued = enqueue();
    Handle graph = nullptr, replay = nullptr;
    const Code ended = cuda.end_capture(stream, &graph);
    const Owned owned_graph(graph, cuda.destroy_graph);
    SKIFF_TRY(enqueued);
    SKIFF_TRY(cuda.check(ended, "recording a plan"));
    SKIFF_TRY(cuda.check(cuda.instantiate_graph(&replay, graph, 0), "preparing a plan"));
    return Owned(replay, cuda.destroy_replay);
}

class GraphPlan : public Plan {
public:
    GraphPlan(const Gpu& gpu, Schedule schedule) : Plan(std::move(schedule)), gpu_(gpu) {}
    ~GraphPlan() override { gpu_.enter(); }

    Status prepare(Gpu& gpu, const LaunchesOf& launches_of) {
        for (const Step& step : schedule().steps) {
            SKIFF_ASSIGN(std::vector<Launch> own, launches_of(step));
            for (Launch& launch : own) launches_.push_back(std::move(launch));
            step_starts_.push_back(launches_.size());
        }
        SKIFF_ASSIGN(functions_, gpu.functions(launches_));
        for (Launch& launch : launches_) std::string().swap(launch.source);
        return {};
    }

    // Without their times.
    std::vector<LaunchTime> list_launches() const {
        std::vector<LaunchTime> list;
        for (size_t step = 0; step < schedule().steps.size(); step++)
            for (size_t i = step_starts_[step]; i < step_starts_[step + 1]; i++)
                list.push_back({step, launches_[i].entry});
        return list;
    }

    Status enqueue_launch(size_t index, const Step& step, const Bindings& bindings, Handle stream,
                          bool after_a_kernel) const {
        const Launch& launch = launches_[index];
        std::vector<uint64_t> values;
        values.reserve(launch.parameters.size());
        for (const Parameter& parameter : launch.parameters) values.push_back(resolve(parameter, step, bindings));
        return gpu_.start(functions_[index], launch, std::move(values), stream,
                          after_a_kernel && starts_early(launch, step));
    }

    Status enqueue_step(size_t index, const Bindings& bindings, Handle stream, bool after_a_kernel) const {
        for (size_t i = step_starts_[index]; i < step_starts_[index + 1]; i++, after_a_kernel = true)
            SKIFF_TRY(enqueue_launch(i, schedule().steps[index], bindings, stream, after_a_kernel));
        return {};
    }

    Status launch(const Bindings& bindings, Handle stream) {
        const Driver& cuda = gpu_.enter();
        if (!replay_ || bindings != recorded_bindings_) {
            const auto enqueue = [&]() -> Status {
                for (size_t step = 0; step < schedule().steps.size(); step++)
                    SKIFF_TRY(enqueue_step(step, bindings, stream, step > 0));
                return {};
            };
            SKIFF_ASSIGN(replay_, record(cuda, stream, enqueue));
            recorded_bindings_ = bindings;
        }
        return gpu_.check(cuda.replay(replay_.get(), stream), "running a plan");
    }

private:
    const Gpu& gpu_;
    std::vector<Launch> launches_;
    std::vector<Handle> functions_;
    std::vector<size_t> step_starts_ = {0};  // in launches_
    Owned replay_ = {nullptr, nullptr};
    Bindings recorded_bindings_;
};

class GpuStream : public Stream, public LaunchTimer {
public:
    GpuStream(const Gpu& gpu, Owned stream) : gpu_(gpu), stream_(std::move(stream)) {}
    ~GpuStream() override { gpu_.enter().finish_stream(stream_.get()); }

    Handle handle() const { return stream_.get(); }

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        return gpu_.check(gpu_.enter().write(address_of(destination), source.data(), source.size(), stream_.get()),
                          "writing to the GPU");
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        return gpu_.check(gpu_.enter().read(destination.data(), address_of(source), destination.size(), stream_.get()),
                          "reading from the GPU");
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        return gpu_.check(gpu_.enter().copy(address_of(destination), address_of(source), bytes, stream_.get()),
                          "copying");
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        return gpu_.check(
            gpu_.enter().fill(address_of(destination), static_cast<unsigned char>(value), bytes, stream_.get()),
            "filling memory");
    }
    Status launch(Plan& plan, const Bindings& bindings) override {
        return static_cast<GraphPlan&>(plan).launch(bindings, stream_.get());
    }
    Status finish() override { return gpu_.check(gpu_.enter().finish_stream(stream_.get()), "running kernels"); }

    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        return time_each(plan.schedule().steps.size(), [&](size_t step) {
            return static_cast<GraphPlan&>(plan).enqueue_step(step, bindings, stream_.get(), false);
        });
    }

    Result<std::vector<LaunchTime>> profile_launches(Plan& plan, const Bindings& bindings) override {
        const auto& graph = static_cast<const GraphPlan&>(plan);
        std::vector<LaunchTime> times = graph.list_launches();
        const auto enqueue = [&](size_t i) {
            return graph.enqueue_launch(i, plan.schedule().steps[times[i].step], bindings, stream_.get(), false);
        };
        SKIFF_ASSIGN(const std::vector<double> seconds, time_each(times.size(), enqueue));
        for (size_t i = 0; i < times.size(); i++) times[i].seconds = seconds[i];
        return times;
    }

private:
    // Where they can be, the events are part of a graph, so that the host's pace does not show. They do keep steps from
    // overlapping.
    Result<std::vector<double>> time_each(size_t steps, const std::function<Status(size_t)>& enqueue_step) {
        const Driver& cuda = gpu_.enter();
        std::vector<Owned> events;
        while (events.size() <= steps) {
            SKIFF_ASSIGN(Owned event, create_event(cuda));
            events.push_back(std::move(event));
        }
        const auto enqueue = [&]() -> Status {
            constexpr unsigned as_graph_node = 1;
            for (size_t step = 0; step <= steps; step++) {
                SKIFF_TRY(
                    gpu_.check(cuda.record_event(events[step].get(), stream_.get(), as_graph_node), "timing a step"));
                if (step < steps) SKIFF_TRY(enqueue_step(step));
            }
            return {};
        };
        Owned replay = {nullptr, nullptr};
        if (cuda.has_events_in_graphs) {
            SKIFF_ASSIGN(replay, record(cuda, stream_.get(), enqueue));
            SKIFF_TRY(gpu_.check(cuda.replay(replay.get(), stream_.get()), "running a plan"));
        } else {
            SKIFF_TRY(enqueue());
        }
        SKIFF_TRY(finish());
        std::vector<double> seconds;
        for (size_t step = 0; step < steps; step++) {
            float milliseconds = 0;
            SKIFF_TRY(gpu_.check(cuda.elapsed_milliseconds(&milliseconds, events[step].get(), events[step + 1].get()),
                                 "timing a step"));
            seconds.push_back(milliseconds * 1e-3);
        }
        return seconds;
    }

    const Gpu& gpu_;
    Owned stream_;
};

}  // namespace

Result<std::unique_ptr<Plan>> make_plan(Gpu& gpu, Schedule schedule, const LaunchesOf& launches_of) {
    auto plan = std::make_unique<GraphPlan>(gpu, std::move(schedule));
    SKIFF_TRY(plan->prepare(gpu, launches_of));
    return plan;
}

Result<std::unique_ptr<Stream>> make_stream(const Gpu& gpu) {
    SKIFF_ASSIGN(Owned stream, create_stream(gpu.enter()));
    return std::make_unique<GpuStream>(gpu, std::move(stream));
}

Handle handle_of(Stream& stream) { return static_cast<GpuStream&>(stream).handle(); }

}  // namespace skiff::cuda
