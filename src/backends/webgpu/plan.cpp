#include "backends/webgpu/plan.h"

#include <algorithm>

#include "base/host.h"
#include "base/numeric.h"
#include "base/thread_pool.h"

namespace skiff::webgpu {

Result<std::unique_ptr<Plan>> BoundPlan::create(Heap& heap, Pipelines& pipelines, Schedule schedule,
                                                const KernelOf& kernel_of) {
    std::unique_ptr<BoundPlan> plan(new BoundPlan(heap, pipelines, std::move(schedule)));
    std::vector<std::vector<Launch>> by_step(plan->schedule().steps.size());
    SKIFF_TRY(for_each_launch(plan->schedule(), kernel_of, [&](size_t step, PortableLaunch launch) -> Status {
        SKIFF_ASSIGN(const Pipelines::Kept* kept, pipelines.keep(std::move(launch.program)));
        by_step[step].push_back({step, kept, launch.workgroups, std::move(launch.arguments)});
        return {};
    }));
    for (std::vector<Launch>& launches : by_step) std::ranges::move(launches, std::back_inserter(plan->launches_));
    return plan;
}

Status BoundPlan::assign(Launch& launch, const Bindings& bindings) const {
    std::vector<Operand> operands;
    auto argument = launch.arguments.begin();
    auto table = launch.kept->tables.begin();
    for (const kl::Memory& memory : launch.kept->program->memories) {
        if (!is_wgsl_operand(memory)) continue;
        const auto [place, bytes] =
            memory.is_buffer() ? locate(*argument++, schedule().steps[launch.step], schedule().bounds, bindings)
                               : Extent{*table++, 4 * int64_t{memory.size}};
        operands.push_back({&buffer_of(place), place.offset, bytes, memory.space == kl::Space::output});
    }
    Result<Assignment> assignment = assign_bindings(operands, heap_);
    if (!assignment) return assignment.error().within("kernel " + launch.kept->program->name);
    assignment->layout.is_flat = launch.workgroups[1] == 1;
    if (assignment->layout != launch.assignment.layout) launch.pipeline = nullptr;
    launch.assignment = *std::move(assignment);
    return {};
}

Status BoundPlan::compile_missing() {
    std::vector<Launch*> missing;
    for (Launch& launch : launches_)
        if (!launch.pipeline) missing.push_back(&launch);
    if (missing.empty()) return {};
    SKIFF_ASSIGN(const auto threads, ThreadPool::create(std::min<int>(std::ssize(missing), usable_cores())));
    std::vector<Status> outcomes(missing.size());
    threads->for_each(std::ssize(missing), [&](int64_t i, int /*thread*/) {
        if (const Result<Object*> pipeline = pipelines_.find(*missing[i]->kept, missing[i]->assignment.layout))
            missing[i]->pipeline = *pipeline;
        else
            outcomes[i] = pipeline.error();
    });
    for (const Status& outcome : outcomes) SKIFF_TRY(outcome);
    return {};
}

// All launches' offsets go into one buffer, which completes their ranges.
Status BoundPlan::upload_offsets() {
    const auto words_of = [](const Launch& launch) {
        return round_up(std::ssize(launch.assignment.offsets), tensor_alignment / 4);
    };
    int64_t count = 0;
    for (const Launch& launch : launches_) count += words_of(launch);
    if (count == 0) return {};
    SKIFF_ASSIGN(offsets_, heap_.gpu.create_buffer(4 * count));
    std::vector<uint32_t> words(count);
    int64_t at = 0;
    for (Launch& launch : launches_) {
        const std::vector<uint32_t>& offsets = launch.assignment.offsets;
        if (offsets.empty()) continue;
        std::ranges::copy(offsets, words.begin() + at);
        launch.assignment.ranges.push_back({offsets_.get(), 4 * at, 4 * std::ssize(offsets)});
        at += words_of(launch);
    }
    return heap_.gpu.write({offsets_.get(), 0, 4 * count}, std::as_bytes(std::span(words)).data());
}

Status BoundPlan::bind(const Bindings& bindings) {
    const int64_t changes = heap_.changes;
    if (bound_ == bindings && bound_changes_ == changes) return {};
    bound_.reset();
    dispatches_.clear();
    for (Launch& launch : launches_) SKIFF_TRY(assign(launch, bindings));
    SKIFF_TRY(compile_missing());
    SKIFF_TRY(upload_offsets());
    for (Launch& launch : launches_) {
        Result<Owned> group = heap_.gpu.bind(*launch.pipeline, launch.assignment.ranges);
        if (!group) return group.error().within("kernel " + launch.kept->program->name);
        launch.bind_group = *std::move(group);
        dispatches_.push_back({launch.pipeline, launch.bind_group.get(), launch.workgroups});
    }
    bound_ = bindings;
    bound_changes_ = changes;
    return {};
}

std::span<const Dispatch> BoundPlan::dispatches(size_t first, size_t end) const {
    const auto start_of = [&](size_t step) {
        return dispatches_.begin() + (std::ranges::lower_bound(launches_, step, {}, &Launch::step) - launches_.begin());
    };
    return {start_of(first), start_of(end)};
}

}  // namespace skiff::webgpu
