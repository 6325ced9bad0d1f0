#include "runtime/pipeline.h"

namespace skiff {
namespace {

// Those of a crossing that this step fills.
int64_t elements_of(const Crossing& crossing, const StepSize& size) {
    return crossing.type.elements({size.tokens, size.sequences, size.outputs});
}

std::span<std::byte> on_host(const Crossing& crossing, const StepSize& size, HostBuffer& exchange) {
    return exchange.bytes().subspan(crossing.offset, stored_bytes(crossing.type.format, elements_of(crossing, size)));
}

Status sum_among_devices(const StagedStep& step, const Crossing& crossing) {
    const int64_t floats = elements_of(crossing, step.size);
    std::vector<BufferRef> places;
    places.reserve(step.joined->exchanges.size());
    for (Buffer* exchange : step.joined->exchanges) places.push_back({exchange, crossing.offset});
    return floats > 0 ? step.joined->collective->all_reduce(step.joined->streams, places, floats) : Status();
}

Status prepare_errand(const StagedStep& step, const Stage& stage) {
    return stage.errand && step.size.tokens > 0 ? step.experts->prepare(*stage.errand) : Status();
}

Status run_errand(const StagedStep& step, const Errand& errand, HostBuffer& exchange) {
    const auto rows_of = [&](std::optional<size_t> crossing) {
        return crossing ? on_host(step.crossings[*crossing], step.size, exchange) : std::span<std::byte>();
    };
    return step.experts->run(errand, rows_of(errand.ids), rows_of(errand.mix));
}

Status bring_inputs(const StagedStep& step, const BoundStage& bound, HostBuffer* exchange) {
    if (bound.stage->errand) SKIFF_TRY(run_errand(step, *bound.stage->errand, *exchange));
    for (const size_t index : bound.stage->reduced) SKIFF_TRY(sum_among_devices(step, step.crossings[index]));
    if (bound.step_data)
        for (const auto& part : step.parts)
            SKIFF_TRY(bound.stream->write({bound.step_data, part.data() - step.data}, part));
    for (const size_t index : bound.stage->received) {
        const Crossing& crossing = step.crossings[index];
        if (const auto rows = on_host(crossing, step.size, *exchange); !rows.empty())
            SKIFF_TRY(bound.stream->write({bound.exchange, crossing.offset}, rows));
    }
    return {};
}

Status fetch_outputs(const StagedStep& step, const BoundStage& bound, HostBuffer* exchange) {
    for (const size_t index : bound.stage->sent) {
        const Crossing& crossing = step.crossings[index];
        if (const auto rows = on_host(crossing, step.size, *exchange); !rows.empty())
            SKIFF_TRY(bound.stream->read(rows, {bound.exchange, crossing.offset}));
    }
    return {};
}

Status enqueue_stage(const StagedStep& step, size_t index, HostBuffer* exchange) {
    const BoundStage& bound = step.stages[index];
    SKIFF_TRY(bring_inputs(step, bound, exchange));
    SKIFF_TRY(bound.stream->launch(*bound.plan, bound.bindings));
    SKIFF_TRY(fetch_outputs(step, bound, exchange));
    // A read of the logits is about to follow, and can share the round trip.
    const bool is_awaited = bound.stage->gives_logits && step.size.outputs > 0;
    return bound.remote && !is_awaited ? bound.remote->submit() : Status();
}

// It leaves `next` at the following wave.
Status enqueue_wave(const StagedStep& step, size_t& next, HostBuffer* exchange) {
    for (const int wave = step.stages[next].stage->wave; next < step.stages.size(); next++) {
        if (step.stages[next].stage->wave != wave) break;
        SKIFF_TRY(enqueue_stage(step, next, exchange));
    }
    return {};
}

// Of the wave before `next`. Between waves, only transfers through the host need a wait.
Status await_wave(const StagedStep& step, size_t next) {
    const int wave = step.stages[next - 1].stage->wave;
    for (size_t end = next; end > 0 && step.stages[end - 1].stage->wave == wave; end--) {
        const size_t i = end - 1;
        const Stage& stage = *step.stages[i].stage;
        if (next == step.stages.size() || !stage.sent.empty() || !stage.received.empty())
            SKIFF_TRY(step.stages[i].stream->finish());
    }
    return {};
}

}  // namespace

void Pipeline::set_exchanges(std::vector<std::unique_ptr<HostBuffer>> buffers) {
    flights_.clear();
    for (auto& buffer : buffers) flights_.push_back({.exchange = std::move(buffer)});
    oldest_ = count_ = 0;
}

// The oldest goes first, and so leaves its device to the one behind it.
Status Pipeline::advance_all() {
    size_t landed = 0;
    for (size_t age = 0; age < count_; age++) {
        auto& [step, next, exchange] = flight(age);
        if (next < step.stages.size()) SKIFF_TRY(prepare_errand(step, *step.stages[next].stage));
        SKIFF_TRY(await_wave(step, next));
        if (next < step.stages.size())
            SKIFF_TRY(enqueue_wave(step, next, exchange.get()));
        else
            landed++;
    }
    oldest_ += landed;
    count_ -= landed;
    return {};
}

Status Pipeline::start(const StagedStep& step, bool overlaps) {
    do {
        SKIFF_TRY(advance_all());
    } while (count_ > 0 && !(overlaps && overlapping_));
    overlapping_ = overlaps;
    if (step.stages.size() == 1) return enqueue_stage(step, 0, nullptr);

    SKIFF_ASSERT(count_ < flights_.size());
    Flight& newest = flight(count_++);
    newest.step = step;
    newest.next = 0;
    SKIFF_TRY(enqueue_wave(step, newest.next, newest.exchange.get()));
    return overlaps ? Status() : enqueue_all();
}

Status Pipeline::enqueue_all() {
    while (count_ > 0 && flight(count_ - 1).next < flight(count_ - 1).step.stages.size()) SKIFF_TRY(advance_all());
    return {};
}

Result<std::vector<KernelTime>> Pipeline::profile(const StagedStep& step) {
    HostBuffer* const exchange = flights_.empty() ? nullptr : flights_[0].exchange.get();
    std::vector<KernelTime> times;
    for (const BoundStage& bound : step.stages) {
        SKIFF_TRY(prepare_errand(step, *bound.stage));
        SKIFF_TRY(bring_inputs(step, bound, exchange));
        SKIFF_ASSIGN(const std::vector<double> seconds, bound.stream->profile(*bound.plan, bound.bindings));
        SKIFF_TRY(fetch_outputs(step, bound, exchange));
        SKIFF_TRY(bound.stream->finish());
        const std::vector<Step>& steps = bound.plan->schedule().steps;
        SKIFF_ASSERT(seconds.size() == steps.size());
        for (size_t i = 0; i < steps.size(); i++) times.push_back({steps[i].kernel.name, steps[i].node, seconds[i]});
    }
    return times;
}

}  // namespace skiff
