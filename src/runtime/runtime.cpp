#include "runtime/runtime.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/numeric.h"
#include "base/progress.h"
#include "device/compile.h"

namespace skiff {
namespace {

// Beyond the largest step: room for the steps of a prompt to queue up without a wait.
constexpr int64_t spare_staging_bytes = 128 << 10;

}  // namespace

Runtime::Runtime(std::unique_ptr<Device> device, const StepLimits& limits)
    : device_(std::move(device)), limits_(limits) {}

Runtime::~Runtime() {
    if (!stream_) return;
    if (const Status done = finish(); !done) log_message(LogLevel::debug, "at the end: {}", done.error().message);
}

Result<std::unique_ptr<Runtime>> Runtime::load(std::unique_ptr<Device> device, ModelGraph model,
                                               const StepLimits& limits, int64_t workspace_bytes) {
    SKIFF_ASSIGN(const Storage storage, measure_storage(model, *device));
    std::unique_ptr<Runtime> runtime(new Runtime(std::move(device), limits));
    runtime->traffic_ = storage.traffic;
    runtime->graph_ = lay_out(model, *runtime->device_, limits.pages);
    SKIFF_TRY(runtime->graph_.status());
    SKIFF_TRY(runtime->allocate(workspace_bytes));
    SKIFF_TRY(runtime->load_inputs(model, storage.weight_bytes));
    return runtime;
}

Status Runtime::allocate(int64_t workspace_bytes) {
    const Bounds largest = bucket_bounds({limits_.tokens, limits_.sequences, limits_.outputs, limits_.tokens}, limits_);
    const int64_t step_bytes = StepLayout(largest).bytes();
    const int64_t logits_bytes = device_->bytes_for(graph_.outputs()[0].type, largest);
    SKIFF_ASSIGN(stream_, device_->create_stream());
    SKIFF_ASSIGN(step_data_, device_->allocate(step_bytes));
    SKIFF_ASSIGN(staging_, device_->allocate_host(step_bytes + spare_staging_bytes));
    SKIFF_ASSIGN(logits_, device_->allocate(logits_bytes));
    SKIFF_ASSIGN(host_logits_, device_->allocate_host(logits_bytes));
    return replace_workspace(workspace_bytes);
}

// Plans keep addresses in the workspace, so they go with it.
Status Runtime::replace_workspace(int64_t bytes) {
    SKIFF_TRY(finish());
    SKIFF_ASSIGN(std::unique_ptr<Buffer> workspace, device_->allocate(bytes));
    buckets_.clear();
    workspace_ = std::move(workspace);
    workspace_bytes_ = bytes;
    return {};
}

Status Runtime::load_inputs(ModelGraph& model, int64_t weight_bytes) {
    inputs_.resize(model.sources.size());
    // Caches first: if their addresses cannot be had, no time is lost on reading weights.
    for (size_t i = 0; i < inputs_.size(); i++) {
        if (const auto* step = std::get_if<StepSource>(&model.sources[i])) inputs_[i] = step->input;
        if (std::holds_alternative<SlotSource>(model.sources[i])) return fail("recurrent state cannot run yet");
        if (!std::holds_alternative<PageSource>(model.sources[i])) continue;
        const int64_t bytes = device_->bytes_for(graph_.inputs()[i].value.type, {});
        Result<std::unique_ptr<Buffer>> buffer = device_->reserve(bytes);
        if (!buffer) return buffer.error().within(fmt::format("a cache of {} tokens", limits_.pages * page_tokens));
        caches_.push_back({buffer->get(), bytes / limits_.pages});
        inputs_[i] = *std::move(buffer);
    }
    Progress progress("loading the model", weight_bytes);
    int64_t loaded_bytes = 0;
    progress.update(loaded_bytes);
    for (size_t i = 0; i < inputs_.size(); i++) {
        auto* loader = std::get_if<WeightLoader>(&model.sources[i]);
        if (!loader) continue;
        const auto& [name, value] = graph_.inputs()[i];
        // The loader is dropped at once, and with it any copy that it holds.
        SKIFF_ASSIGN(const SharedBytes bytes, std::exchange(*loader, nullptr)());
        Result<std::unique_ptr<Buffer>> buffer = device_->load(value.type, bytes);
        if (!buffer) return buffer.error().within(name);
        inputs_[i] = *std::move(buffer);
        progress.update(loaded_bytes += device_->bytes_for(value.type, {}));
    }
    return {};
}

Status Runtime::commit_pages(int64_t count) {
    SKIFF_ASSERT(count <= limits_.pages);
    if (count <= committed_pages_) return {};
    for (const Cache& cache : caches_)
        if (const Status committed = cache.buffer->commit(count * cache.page_bytes); !committed)
            return committed.error().within(fmt::format("growing the cache to {} tokens", count * page_tokens));
    committed_pages_ = count;
    return {};
}

Status Runtime::copy_page(int32_t from, int32_t to) {
    SKIFF_ASSERT(from < committed_pages_ && to < committed_pages_);
    for (const auto& [buffer, page_bytes] : caches_)
        SKIFF_TRY(stream_->copy({buffer, to * page_bytes}, {buffer, from * page_bytes}, page_bytes));
    return {};
}

Result<Runtime::Bucket*> Runtime::bucket(const Bounds& bounds) {
    if (const auto found = buckets_.find(bounds); found != buckets_.end()) return &found->second;

    SKIFF_ASSIGN(std::unique_ptr<Plan> plan, compile(*device_, graph_, bounds));
    // The workspace was sized for the largest steps. A kernel for a size between may still want more scratch.
    if (const int64_t bytes = plan->schedule().workspace_bytes; bytes > workspace_bytes_)
        SKIFF_TRY(replace_workspace(bytes));

    const StepLayout layout(bounds);
    Bindings bindings = {.outputs = {{logits_.get()}}, .workspace = {workspace_.get()}, .counts = {step_data_.get()}};
    for (const auto& source : inputs_) {
        const auto* input = std::get_if<StepInput>(&source);
        bindings.inputs.push_back(input ? BufferRef{step_data_.get(), layout.offset(*input)}
                                        : BufferRef{std::get<std::unique_ptr<Buffer>>(source).get()});
    }
    return &buckets_.emplace(bounds, Bucket{layout, std::move(plan), std::move(bindings)}).first->second;
}

Result<Runtime::Bucket*> Runtime::stage(std::span<const StepPart> parts, const StepSize& size) {
    SKIFF_ASSIGN(Bucket * chosen, bucket(bucket_bounds(size, limits_)));
    const std::span<std::byte> staging = staging_->bytes();
    if (staged_bytes_ + chosen->layout.bytes() > std::ssize(staging)) SKIFF_TRY(finish());
    const std::span<const std::byte> data = chosen->layout.write(parts, staging.data() + staged_bytes_);
    staged_bytes_ += round_up(std::ssize(data), tensor_alignment);
    SKIFF_TRY(stream_->write({step_data_.get()}, data));
    return chosen;
}

Result<std::span<float>> Runtime::run(std::span<const StepPart> parts) {
    const StepSize size = size_of(parts);
    SKIFF_ASSIGN(Bucket * chosen, stage(parts, size));
    SKIFF_TRY(stream_->launch(*chosen->plan, chosen->bindings));
    const std::span<float> logits(reinterpret_cast<float*>(host_logits_->bytes().data()),
                                  size.outputs * graph_.outputs()[0].type.width());
    if (logits.empty()) return logits;
    SKIFF_TRY(stream_->read(std::as_writable_bytes(logits), {logits_.get()}));
    SKIFF_TRY(finish());
    return logits;
}

Result<std::vector<KernelTime>> Runtime::profile(std::span<const StepPart> parts) {
    SKIFF_ASSIGN(Bucket * chosen, stage(parts, size_of(parts)));
    SKIFF_ASSIGN(const std::vector<double> seconds, stream_->profile(*chosen->plan, chosen->bindings));
    const std::vector<Step>& steps = chosen->plan->schedule().steps;
    SKIFF_ASSERT(seconds.size() == steps.size());
    std::vector<KernelTime> times;
    times.reserve(steps.size());
    for (size_t i = 0; i < steps.size(); i++) times.push_back({steps[i].kernel.name, steps[i].node, seconds[i]});
    return times;
}

Status Runtime::finish() {
    SKIFF_TRY(stream_->finish());
    staged_bytes_ = 0;
    return {};
}

}  // namespace skiff
