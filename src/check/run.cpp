#include "check/run.h"

#include <algorithm>
#include <bit>
#include <set>

#include "device/compile.h"

namespace skiff::checks {
namespace {

constexpr int64_t guard_bytes = 4096;
constexpr int64_t vast_bytes = int64_t{1} << 30;
// Every cache is filled with the same bounds, so that a device compiles few kernels for it.
constexpr Bounds fill_bounds = {.tokens = 512, .sequence_tokens = 512};

// The same graph, with the layouts that the device wants.
Graph with_layouts(const Device& device, const Problem& problem) {
    const bool plain_caches = needs_plain_caches(device, problem.graph);
    Graph graph;
    std::vector<Value> values(problem.graph.value_count());
    for (size_t i = 0; i < problem.sources.size(); i++) {
        const auto& [name, value] = problem.graph.inputs()[i];
        TensorType type = value.type;
        const Source& source = problem.sources[i];
        if (source.use == Use::filters)
            type.layout = filters_layout_in(device, problem.graph, value, problem.bounds);
        else if (source.use && !(plain_caches && source.kind == Source::cache))
            type.layout = device.layout_for(type, *source.use);
        values[value.id] = graph.input(name, type);
    }
    for (const Node& node : problem.graph.nodes()) {
        std::vector<Value> inputs = node.inputs;
        for (Value& input : inputs)
            if (input) input = values[input.id];
        const std::vector<Value> outputs = graph.apply_all(node.op, inputs);
        for (size_t i = 0; i < outputs.size(); i++) values[node.outputs[i].id] = outputs[i];
    }
    for (const Value& output : problem.graph.outputs()) graph.add_output(values[output.id]);
    return graph;
}

Result<std::unique_ptr<Buffer>> reserve_whole(Device& device, int64_t bytes) {
    SKIFF_ASSIGN(auto buffer, device.reserve(bytes));
    SKIFF_TRY(buffer->commit(bytes));
    return buffer;
}

bool is_poison(std::span<const std::byte> bytes) {
    return std::ranges::all_of(bytes, [](std::byte byte) { return byte == poison; });
}

double median(std::vector<double> values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
}

class Runner {
public:
    Runner(Device& device, std::unique_ptr<Stream> stream, const Problem& problem)
        : device_(device), problem_(problem), graph_(with_layouts(device, problem)), stream_(std::move(stream)) {}
    Runner(const Runner&) = delete;
    Runner& operator=(const Runner&) = delete;
    // After an error, work may still be using the members.
    ~Runner() { static_cast<void>(stream_->finish()); }

    // Without `repeats`, nothing is timed.
    Result<Run> run(std::byte spare, int repeats) {
        SKIFF_ASSIGN(Plan* const plan, prepare(graph_, problem_.bounds, bindings_));
        for (size_t i = 0; i < problem_.sources.size(); i++) {
            SKIFF_ASSIGN(const BufferRef input, place(graph_.inputs()[i].value.type, problem_.sources[i], spare));
            bindings_.inputs.push_back(input);
        }
        for (const Value& output : graph_.outputs()) {
            SKIFF_ASSIGN(const BufferRef buffer, allocate(size_of(output.type) + guard_bytes));
            bindings_.outputs.push_back(buffer);
        }
        Run run;
        for (const Step& step : plan->schedule().steps)
            if (std::ranges::count(run.kernels, step.kernel.name) == 0) run.kernels.push_back(step.kernel.name);
        for (const Launch& launch : problem_.launches) {
            SKIFF_TRY(feed(launch));
            if (repeats > 0) {
                SKIFF_ASSIGN(run.times, time(*plan, launch, repeats));
            } else {
                SKIFF_TRY(poison_results(*plan, launch));
                SKIFF_TRY(stream_->launch(*plan, bindings_));
            }
            SKIFF_TRY(read_results(*plan, launch));
            SKIFF_ASSIGN(Outputs outputs, real_outputs(launch));
            run.outputs.push_back(std::move(outputs));
        }
        return run;
    }

private:
    int64_t size_of(const TensorType& type) const { return device_.bytes_for(type, problem_.bounds); }

    Result<BufferRef> keep(Result<std::unique_ptr<Buffer>> buffer) {
        SKIFF_TRY(buffer);
        return BufferRef{buffers_.emplace_back(*std::move(buffer)).get()};
    }
    Result<BufferRef> allocate(int64_t bytes) { return keep(device_.allocate(bytes)); }

    // Compiles, and binds a workspace and counts.
    Result<Plan*> prepare(const Graph& graph, const Bounds& bounds, Bindings& bindings) {
        SKIFF_ASSIGN(auto plan, compile(device_, graph, bounds));
        SKIFF_ASSIGN(bindings.workspace, allocate(plan->schedule().workspace_bytes + guard_bytes));
        SKIFF_ASSIGN(bindings.counts, allocate(sizeof(Counts)));
        return plans_.emplace_back(std::move(plan)).get();
    }

    Result<BufferRef> place(const TensorType& type, const Source& source, std::byte spare) {
        if (source.kind == Source::constant) return keep(device_.load(type, source.bytes));
        const int64_t bytes = size_of(type);
        if (source.kind == Source::step) return source.columns ? keep(reserve_whole(device_, bytes)) : allocate(bytes);

        SKIFF_ASSIGN(const BufferRef cache, keep(reserve_whole(device_, bytes)));
        if (bytes < vast_bytes) {
            SKIFF_TRY(stream_->fill(cache, spare, bytes));
        } else {
            const int64_t page_bytes = bytes / type.size(0);
            std::set<int64_t> pages;
            for (const int32_t slot : source.slots) pages.insert(slot / page_tokens);
            for (const int64_t page : pages) SKIFF_TRY(stream_->fill(cache + page * page_bytes, spare, page_bytes));
        }
        if (!source.slots.empty()) SKIFF_TRY(fill_cache(cache, type, source));
        return cache;
    }

    // Only the device knows the layout of its pages, so the rows go through CacheWrite.
    Status fill_cache(BufferRef cache, const TensorType& type, const Source& source) {
        Graph graph;
        graph.apply(op::CacheWrite{}, {graph.input("cache", type),
                                       graph.input("rows", {Format::f32, {Symbol::tokens, type.size(1), type.width()}}),
                                       graph.input("slots", {Format::i32, {Symbol::tokens}})});
        Bindings bindings;
        SKIFF_ASSIGN(Plan* const plan, prepare(graph, fill_bounds, bindings));
        const int64_t row_bytes = stored_bytes(Format::f32, type.size(1) * type.width());
        SKIFF_ASSIGN(const BufferRef rows, allocate(fill_bounds.tokens * row_bytes));
        SKIFF_ASSIGN(const BufferRef slots, allocate(stored_bytes(Format::i32, fill_bounds.tokens)));
        bindings.inputs = {cache, rows, slots};
        for (int64_t first = 0; first < std::ssize(source.slots); first += fill_bounds.tokens) {
            const int64_t count = std::min(fill_bounds.tokens, std::ssize(source.slots) - first);
            fill_counts_ = {static_cast<int32_t>(count)};
            SKIFF_TRY(stream_->write(bindings.counts, std::as_bytes(std::span(fill_counts_))));
            SKIFF_TRY(stream_->write(rows, source.bytes.bytes.subspan(first * row_bytes, count * row_bytes)));
            SKIFF_TRY(stream_->write(slots, std::as_bytes(std::span(source.slots).subspan(first, count))));
            SKIFF_TRY(stream_->launch(*plan, bindings));
            SKIFF_TRY(stream_->finish());
        }
        return {};
    }

    Status feed(const Launch& launch) {
        for (size_t i = 0; i < problem_.sources.size(); i++) {
            const Source& source = problem_.sources[i];
            if (source.kind != Source::step) continue;
            const Value& input = problem_.graph.inputs()[i].value;
            if (!source.columns) SKIFF_TRY(stream_->fill(bindings_.inputs[i], poison, size_of(input.type)));
            const auto fed = launch.feeds.find(input.id);
            if (fed == launch.feeds.end()) continue;
            const auto bytes = fed->second.bytes;
            const size_t run = source.columns ? stored_bytes(input.type.format, source.columns) : bytes.size();
            for (size_t at = 0; at < bytes.size(); at += run) {
                const int64_t offset = at ? stored_bytes(input.type.format, at / run * input.type.width()) : 0;
                SKIFF_TRY(stream_->write(bindings_.inputs[i] + offset, bytes.subspan(at, run)));
            }
        }
        return stream_->write(bindings_.counts, std::as_bytes(std::span(launch.counts)));
    }

    Status poison_results(const Plan& plan, const Launch& launch) {
        SKIFF_TRY(stream_->fill(bindings_.workspace, poison, plan.schedule().workspace_bytes + guard_bytes));
        read_outputs_.resize(graph_.outputs().size());
        for (size_t i = 0; i < read_outputs_.size(); i++) {
            const TensorType& type = graph_.outputs()[i].type;
            read_outputs_[i].resize(size_of(type) + guard_bytes);
            SKIFF_TRY(stream_->fill(bindings_.outputs[i], poison, std::ssize(read_outputs_[i])));
            const int64_t elements = real_rows(type, launch.counts) * type.inner_elements();
            if (type.format == Format::i32 && elements > 0)
                SKIFF_TRY(stream_->fill(bindings_.outputs[i], integer_poison, stored_bytes(Format::i32, elements)));
        }
        return {};
    }

    Result<std::vector<LaunchTime>> time_launches(Plan& plan, int repeats) {
        std::vector<LaunchTime> launches;
        auto* const timer = dynamic_cast<LaunchTimer*>(stream_.get());
        std::vector<std::vector<double>> samples;
        for (int repeat = 0; timer && repeat < repeats; repeat++) {
            SKIFF_ASSIGN(launches, timer->profile_launches(plan, bindings_));
            samples.resize(launches.size());
            for (size_t i = 0; i < launches.size(); i++) samples[i].push_back(launches[i].seconds);
        }
        for (size_t i = 0; i < launches.size(); i++) launches[i].seconds = median(samples[i]);
        return launches;
    }

    Result<std::vector<StepTime>> time(Plan& plan, const Launch& launch, int repeats) {
        SKIFF_ASSIGN(const std::vector<LaunchTime> launches, time_launches(plan, repeats));
        const std::vector<Step>& steps = plan.schedule().steps;
        std::vector<std::vector<double>> samples(steps.size());
        for (int repeat = 0; repeat < repeats; repeat++) {
            SKIFF_TRY(poison_results(plan, launch));
            SKIFF_ASSIGN(const std::vector<double> seconds, stream_->profile(plan, bindings_));
            for (size_t i = 0; i < steps.size(); i++) samples[i].push_back(seconds[i]);
        }
        std::vector<StepTime> times(steps.size());
        for (size_t i = 0; i < steps.size(); i++) times[i] = {op_name(steps[i].node.op), median(samples[i])};
        for (const LaunchTime& launch : launches)
            if (std::ranges::count(launches, launch.step, &LaunchTime::step) > 1)
                times[launch.step].launches.push_back(launch);
        return times;
    }

    Status read_results(const Plan& plan, const Launch& launch) {
        for (size_t i = 0; i < read_outputs_.size(); i++)
            SKIFF_TRY(stream_->read(read_outputs_[i], bindings_.outputs[i]));
        SKIFF_TRY(stream_->read(read_guard_, bindings_.workspace + plan.schedule().workspace_bytes));
        SKIFF_TRY(stream_->finish());
        if (!is_poison(read_guard_)) return fail("a kernel wrote past the workspace, with {} tokens", launch.counts[0]);
        return {};
    }

    Result<Outputs> real_outputs(const Launch& launch) const {
        Outputs outputs;
        for (size_t i = 0; i < read_outputs_.size(); i++) {
            const TensorType& type = graph_.outputs()[i].type;
            const int64_t rows = real_rows(type, launch.counts);
            std::vector<float>& values = outputs.emplace_back(rows * type.inner_elements());
            decode(Format::f32, read_outputs_[i].data(), values);
            if (type.format == Format::i32)
                for (float& value : values) value = static_cast<float>(std::bit_cast<int32_t>(value));
            if (!is_poison(std::span(read_outputs_[i]).subspan(values.size() * sizeof(float))))
                return fail("a kernel wrote past the {} real rows of output {}", rows, i);
        }
        return outputs;
    }

    Device& device_;
    const Problem& problem_;
    Graph graph_;
    std::unique_ptr<Stream> stream_;
    std::vector<std::unique_ptr<Buffer>> buffers_;
    std::vector<std::unique_ptr<Plan>> plans_;
    Bindings bindings_;
    Counts fill_counts_ = {};
    std::vector<std::vector<std::byte>> read_outputs_;
    std::array<std::byte, guard_bytes> read_guard_ = {};
};

Result<Run> run_repeatedly(Device& device, const Problem& problem, std::byte spare, int repeats) {
    SKIFF_TRY(problem.graph.status());
    SKIFF_ASSIGN(auto stream, device.create_stream());
    return Runner(device, std::move(stream), problem).run(spare, repeats);
}

}  // namespace

Result<Run> run_problem(Device& device, const Problem& problem, std::byte spare) {
    return run_repeatedly(device, problem, spare, 0);
}

Result<Run> time_problem(Device& device, const Problem& problem, int repeats) {
    return run_repeatedly(device, problem, poison, repeats);
}

Status check_room(Device& device, const Problem& problem) {
    std::vector<std::unique_ptr<Buffer>> held;
    for (const Graph::Input& input : problem.graph.inputs()) {
        const int64_t bytes = stored_bytes(input.value.type.format, input.value.type.elements(problem.bounds));
        if (bytes < vast_bytes) continue;
        SKIFF_ASSIGN(auto buffer, reserve_whole(device, bytes));
        held.push_back(std::move(buffer));
    }
    return {};
}

}  // namespace skiff::checks
