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

Runtime::Runtime(std::unique_ptr<Device> device, StepLimits limits)
    : device_(std::move(device)), limits_(std::move(limits)), committed_pages_(limits_.pages.size()) {}

Runtime::~Runtime() {
    if (!stream_) return;
    if (const Status done = finish(); !done) log_message(LogLevel::debug, "at the end: {}", done.error().message);
}

Result<std::unique_ptr<Runtime>> Runtime::load(std::unique_ptr<Device> device, ModelGraph model,
                                               const StepLimits& limits, int64_t workspace_bytes) {
    SKIFF_ASSIGN(const Storage storage, measure_storage(model, *device));
    std::unique_ptr<Runtime> runtime(new Runtime(std::move(device), limits));
    runtime->traffic_ = storage.traffic;
    runtime->graph_ = lay_out(model, *runtime->device_, limits);
    if (model.draft) runtime->draft_graph_ = lay_out(model, *runtime->device_, limits, Role::drafter);
    runtime->groups_ = model.groups;
    SKIFF_TRY(runtime->graph_.status());
    SKIFF_TRY(runtime->allocate(workspace_bytes));
    SKIFF_TRY(runtime->load_inputs(model, storage.weight_bytes));
    return runtime;
}

Status Runtime::allocate(int64_t workspace_bytes) {
    const Bounds largest = bucket_bounds({limits_.tokens, limits_.sequences, limits_.outputs, limits_.tokens}, limits_);
    const int64_t step_bytes = StepLayout(largest, groups_).bytes();
    const int64_t logits_bytes = device_->bytes_for(graph_.outputs()[0].type, largest);
    SKIFF_ASSIGN(stream_, device_->create_stream());
    SKIFF_ASSIGN(step_data_, device_->allocate(step_bytes));
    SKIFF_ASSIGN(staging_, device_->allocate_host(step_bytes + spare_staging_bytes));
    SKIFF_ASSIGN(logits_, device_->allocate(logits_bytes));
    SKIFF_ASSIGN(host_logits_, device_->allocate_host(logits_bytes));
    const int64_t shortlists_bytes = largest.outputs * shortlist_bytes(graph_.outputs()[0].type);
    SKIFF_ASSIGN(shortlists_, device_->allocate(shortlists_bytes));
    SKIFF_ASSIGN(host_shortlists_, device_->allocate_host(shortlists_bytes));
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
        if (const auto* step = std::get_if<StepSource>(&model.sources[i])) inputs_[i] = *step;
        const auto* paged = std::get_if<PageSource>(&model.sources[i]);
        if (!paged && !std::holds_alternative<SlotSource>(model.sources[i])) continue;
        const auto& [name, value] = graph_.inputs()[i];
        const int64_t bytes = device_->bytes_for(value.type, {});
        Result<std::unique_ptr<Buffer>> buffer = device_->reserve(bytes);
        if (!buffer) return buffer.error().within(fmt::format("a cache of {} tokens", limits_.pages[0] * page_tokens));
        planes_.push_back({name, value.type, paged ? std::optional(paged->group) : std::nullopt, buffer->get(),
                           bytes / value.type.size(0)});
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

Status Runtime::commit_units(std::optional<int> group, int64_t count, int64_t& committed) {
    if (count <= committed) return {};
    for (const Plane& plane : planes_) {
        if (plane.group != group) continue;
        SKIFF_ASSERT(count <= plane.type.size(0));
        SKIFF_TRY(plane.buffer->commit(count * plane.unit_bytes));
    }
    committed = count;
    return {};
}

Status Runtime::commit(std::span<const int64_t> pages, int64_t slots) {
    Status status = commit_units(std::nullopt, slots, committed_slots_);
    for (int group = 0; status && group < std::ssize(pages); group++)
        status = commit_units(group, pages[group], committed_pages_[group]);
    if (status) return {};
    return status.error().within(fmt::format("growing the cache to {} tokens", pages[0] * page_tokens));
}

Status Runtime::copy_page(int group, int32_t from, int32_t to) {
    SKIFF_ASSERT(from < committed_pages_[group] && to < committed_pages_[group]);
    for (const Plane& plane : planes_) {
        if (plane.group != group) continue;
        const int64_t bytes = plane.unit_bytes;
        SKIFF_TRY(stream_->copy({plane.buffer, to * bytes}, {plane.buffer, from * bytes}, bytes));
    }
    return {};
}

Status Runtime::read_units(const Plane& plane, std::span<const int32_t> units, std::span<std::byte> plain) {
    const int64_t bytes = plane.unit_bytes, count = std::ssize(units);
    SKIFF_ASSERT(std::ssize(plain) == count * plane.plain_unit_bytes());
    std::vector<std::byte> stored(count * bytes);
    Status status;
    for (int64_t i = 0; status && i < count; i++)
        status = stream_->read(std::span(stored).subspan(i * bytes, bytes), {plane.buffer, units[i] * bytes});
    SKIFF_TRY(finish());
    SKIFF_TRY(status);
    for (int64_t i = 0; i < count; i++)
        device_->export_page(plane.type, &stored[i * bytes], &plain[i * plane.plain_unit_bytes()]);
    return {};
}

Status Runtime::write_units(const Plane& plane, std::span<const int32_t> units, std::span<const std::byte> plain) {
    const int64_t bytes = plane.unit_bytes, count = std::ssize(units);
    SKIFF_ASSERT(std::ssize(plain) == count * plane.plain_unit_bytes());
    std::vector<std::byte> stored(count * bytes);
    Status status;
    for (int64_t i = 0; status && i < count; i++) {
        device_->import_page(plane.type, &plain[i * plane.plain_unit_bytes()], &stored[i * bytes]);
        status = stream_->write({plane.buffer, units[i] * bytes}, std::span(stored).subspan(i * bytes, bytes));
    }
    SKIFF_TRY(finish());
    return status;
}

Graph Runtime::graph_for(Pass pass) const {
    Graph graph = pass == Pass::drafts ? draft_graph_ : graph_;
    if (pass != Pass::logits) graph.add_output(graph.apply(op::Shortlist{}, {graph.outputs()[0]}));
    return graph;
}

Result<Runtime::Bucket*> Runtime::bucket(const Bounds& bounds, Pass pass) {
    const std::pair key = {bounds, pass};
    if (const auto found = buckets_.find(key); found != buckets_.end()) return &found->second;

    SKIFF_ASSIGN(std::unique_ptr<Plan> plan, compile(*device_, graph_for(pass), bounds));
    // The workspace was sized for the largest steps. A kernel for a size between may still want more scratch.
    if (const int64_t bytes = plan->schedule().workspace_bytes; bytes > workspace_bytes_)
        SKIFF_TRY(replace_workspace(bytes));

    const StepLayout layout(bounds, groups_);
    Bindings bindings = {.outputs = {{logits_.get()}}, .workspace = {workspace_.get()}, .counts = {step_data_.get()}};
    if (pass != Pass::logits) bindings.outputs.push_back({shortlists_.get()});
    for (const auto& source : inputs_) {
        const auto* input = std::get_if<StepSource>(&source);
        bindings.inputs.push_back(input ? BufferRef{step_data_.get(), layout.offset(*input)}
                                        : BufferRef{std::get<std::unique_ptr<Buffer>>(source).get()});
    }
    return &buckets_.emplace(key, Bucket{layout, std::move(plan), std::move(bindings)}).first->second;
}

Result<Runtime::Bucket*> Runtime::stage(std::span<const StepPart> parts, Pass pass) {
    SKIFF_ASSIGN(Bucket * chosen, bucket(bucket_bounds(size_of(parts), limits_), pass));
    const std::span<std::byte> staging = staging_->bytes();
    if (staged_bytes_ + chosen->layout.bytes() > std::ssize(staging)) SKIFF_TRY(finish());
    std::byte* data = staging.data() + staged_bytes_;
    chosen->layout.write(parts, data, staged_parts_);
    const std::span<const std::byte> last = staged_parts_.back();
    staged_bytes_ += round_up(last.data() - data + std::ssize(last), tensor_alignment);
    for (const auto& part : staged_parts_) SKIFF_TRY(stream_->write({step_data_.get(), part.data() - data}, part));
    return chosen;
}

Status Runtime::launch(std::span<const StepPart> parts, Pass pass) {
    SKIFF_ASSIGN(Bucket * chosen, stage(parts, pass));
    return stream_->launch(*chosen->plan, chosen->bindings);
}

Status Runtime::read(std::span<std::byte> destination, BufferRef source) {
    if (destination.empty()) return {};
    SKIFF_TRY(stream_->read(destination, source));
    return finish();
}

Result<std::span<float>> Runtime::read_logits(int64_t first_row, int64_t rows) {
    const int64_t width = graph_.outputs()[0].type.width(), offset = first_row * width * int64_t{sizeof(float)};
    const std::span<float> logits(reinterpret_cast<float*>(host_logits_->bytes().data() + offset), rows * width);
    SKIFF_TRY(read(std::as_writable_bytes(logits), {logits_.get(), offset}));
    return logits;
}

Result<std::span<const op::Shortlist::Entry>> Runtime::read_shortlists(int64_t rows) {
    using Entry = op::Shortlist::Entry;
    const std::span<std::byte> bytes =
        host_shortlists_->bytes().first(rows * shortlist_bytes(graph_.outputs()[0].type));
    SKIFF_TRY(read(bytes, {shortlists_.get()}));
    return std::span(reinterpret_cast<const Entry*>(bytes.data()), bytes.size() / sizeof(Entry));
}

Result<std::vector<KernelTime>> Runtime::profile(std::span<const StepPart> parts) {
    SKIFF_ASSIGN(Bucket * chosen, stage(parts, Pass::logits));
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
