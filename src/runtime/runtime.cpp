#include "runtime/runtime.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/numeric.h"
#include "base/progress.h"
#include "base/strings.h"
#include "device/compile.h"

namespace skiff {
namespace {

// Beyond the largest step: room for the steps of a prompt to queue up without a wait.
constexpr int64_t spare_staging_bytes = 128 << 10;
// A pipeline runs dry at each such wait.
constexpr int64_t spare_pipeline_staging_bytes = 4 << 20;

}  // namespace

Runtime::Runtime(std::vector<std::unique_ptr<Device>> devices, Placement placement, StepLimits limits)
    : devices_(std::move(devices)),
      placement_(std::move(placement)),
      limits_(std::move(limits)),
      least_streamed_tokens_(placement_.least_streamed_tokens()),
      shards_(devices_.size()) {
    for (const auto& device : devices_) remotes_.push_back(dynamic_cast<Remote*>(device.get()));
}

Runtime::~Runtime() {
    if (const Status done = finish(); !done) log_message(LogLevel::debug, "at the end: {}", done.error().message);
    if (const ExpertCounts counts = expert_counts(); counts.slots > 0 || counts.streamed_bytes > 0)
        log_message(LogLevel::info,
                    "{} of {} choices met a hot expert, after {} swaps, and {} of experts were streamed",
                    counts.hot_slots, counts.slots, counts.swaps, format_bytes(counts.streamed_bytes));
}

Result<std::unique_ptr<Runtime>> Runtime::load(std::vector<std::unique_ptr<Device>> devices, ModelGraph model,
                                               Placement placement, const StepLimits& limits,
                                               std::span<const int64_t> workspace_bytes) {
    std::unique_ptr<Runtime> runtime(new Runtime(std::move(devices), std::move(placement), limits));
    runtime->workspace_bytes_.assign(workspace_bytes.begin(), workspace_bytes.end());
    runtime->logits_type_ = model.graph.outputs()[0].type;
    runtime->groups_ = model.groups;
    for (const InputSource& source : model.sources) {
        const auto* step = std::get_if<StepSource>(&source);
        runtime->step_sources_.push_back(step ? std::optional(*step) : std::nullopt);
    }
    for (int device = 0; device < std::ssize(runtime->devices_); device++) {
        SKIFF_ASSIGN(const Storage storage, measure_storage({model, runtime->placement_, runtime->devices_}, device));
        runtime->traffic_.add(storage.traffic);
    }
    SKIFF_TRY(runtime->load_shards(model));
    return runtime;
}

// Weights come last: if anything else cannot be had, no time is lost on reading them.
Status Runtime::load_shards(ModelGraph& model) {
    const PlacedModel placed = {model, placement_, devices_};
    SKIFF_ASSIGN(itineraries_, make_itineraries(placed, limits_));
    if (!staging_) SKIFF_TRY(allocate_host(model));
    std::vector<std::unique_ptr<Shard>> fresh(devices_.size());
    std::vector<std::vector<TensorType>> types(devices_.size());
    for (int device = 0; device < std::ssize(devices_); device++) {
        if (shards_[device]) continue;
        types[device] = lay_out(placed, device, limits_);
        SKIFF_ASSIGN(fresh[device], allocate_shard(placed, device, types[device]));
    }
    SKIFF_ASSIGN(std::vector<SharedBytes> offloaded, load_weights(model, fresh, types));
    for (size_t device = 0; device < fresh.size(); device++)
        if (fresh[device]) shards_[device] = std::move(fresh[device]);
    list_planes(placed);
    SKIFF_TRY(load_experts(placed, std::move(offloaded)));
    return join_devices();
}

// Its devices are of this process, and so are never loaded anew.
Status Runtime::load_experts(const PlacedModel& placed, std::vector<SharedBytes> weights) {
    if (placement_.offloaded.empty() || experts_) return {};
    std::vector<Stream*> streams;
    streams.reserve(shards_.size());
    for (const auto& shard : shards_) streams.push_back(shard->stream.get());
    SKIFF_ASSIGN(experts_, ExpertCache::load(placed, limits_, streams, std::move(weights)));
    staged_.experts = experts_.get();
    return {};
}

Status Runtime::join_devices() {
    if (placement_.joined.empty() || joined_.collective) return {};
    std::vector<Device*> members;
    for (const int device : placement_.joined) {
        members.push_back(devices_[device].get());
        joined_.streams.push_back(shards_[device]->stream.get());
        joined_.exchanges.push_back(shards_[device]->exchange.get());
    }
    SKIFF_ASSIGN(joined_.collective, dynamic_cast<Joinable&>(*members[0]).join(members));
    staged_.joined = &joined_;
    return {};
}

// From the last stage's device, which is a GPU of this machine if any is.
Status Runtime::allocate_host(const ModelGraph& model) {
    const Itinerary& main = itineraries_[0];
    const PlacedModel placed = {model, placement_, devices_};
    const int last = std::ranges::find(main.stages, true, &Stage::gives_logits)->device;
    Device& device = *devices_[last];
    const StepBuffers sizes = measure_step_buffers(placed, last, itineraries_, limits_);
    const size_t depth = main.visits_each_device_once() ? main.stages.size() : 1;
    std::vector<std::unique_ptr<HostBuffer>> exchanges(sizes.exchange > 0 ? depth : 0);
    for (auto& exchange : exchanges) {
        SKIFF_ASSIGN(exchange, device.allocate_host(sizes.exchange));
    }
    pipeline_.set_exchanges(std::move(exchanges));
    SKIFF_ASSIGN(host_logits_, device.allocate_host(sizes.logits));
    SKIFF_ASSIGN(host_shortlists_, device.allocate_host(sizes.shortlists));
    SKIFF_ASSIGN(staging_, device.allocate_host(sizes.step_data +
                                                (depth > 1 ? spare_pipeline_staging_bytes : spare_staging_bytes)));
    return {};
}

Result<std::unique_ptr<Runtime::Shard>> Runtime::allocate_shard(const PlacedModel& placed, int device,
                                                                std::span<const TensorType> types) {
    Device& holder = *devices_[device];
    const StepBuffers sizes = measure_step_buffers(placed, device, itineraries_, limits_);
    auto shard = std::make_unique<Shard>();
    SKIFF_ASSIGN(shard->stream, holder.create_stream());
    for (const auto& [buffer, bytes] : {std::pair{&shard->step_data, sizes.step_data},
                                        {&shard->exchange, sizes.exchange},
                                        {&shard->logits, sizes.logits},
                                        {&shard->shortlists, sizes.shortlists}}) {
        if (bytes == 0) continue;
        SKIFF_ASSIGN(*buffer, holder.allocate(bytes));
    }
    SKIFF_ASSIGN(shard->workspace, holder.allocate(workspace_bytes_[device]));
    shard->inputs.resize(types.size());
    for (size_t i = 0; i < types.size(); i++) {
        if (!placement_.holds[device][i] || !is_plane(placed.model.sources[i])) continue;
        Result<std::unique_ptr<Buffer>> buffer = holder.reserve(holder.bytes_for(types[i], {}));
        if (!buffer) return buffer.error().within(fmt::format("a cache of {} tokens", limits_.pages[0] * page_tokens));
        shard->inputs[i] = *std::move(buffer);
    }
    return shard;
}

Result<std::vector<SharedBytes>> Runtime::load_weights(ModelGraph& model,
                                                       std::span<const std::unique_ptr<Shard>> shards,
                                                       std::span<const std::vector<TensorType>> types) {
    std::vector<std::pair<size_t, int>> copies;  // input and device
    int64_t all_bytes = 0, loaded_bytes = 0;
    for (size_t i = 0; i < model.sources.size(); i++) {
        for (int device = 0; device < std::ssize(shards); device++) {
            if (!shards[device] || !placement_.holds[device][i]) continue;
            if (!std::holds_alternative<WeightLoader>(model.sources[i])) continue;
            copies.emplace_back(i, device);
            all_bytes += devices_[device]->bytes_for(types[device][i], {});
        }
    }
    Progress progress("loading the model", all_bytes);
    progress.update(loaded_bytes);
    std::set<size_t> offloaded;
    for (const OffloadedBlock& block : placement_.offloaded)
        for (const OffloadedBlock::Tensor& tensor : block.tensors) offloaded.insert(tensor.whole);
    std::vector<SharedBytes> kept(model.sources.size());
    SharedBytes bytes;
    for (const auto& [i, device] : copies) {
        // The loader is dropped at once, and with it any copy that it holds.
        if (auto& loader = std::get<WeightLoader>(model.sources[i])) {
            bytes = {};
            SKIFF_ASSIGN(bytes, std::exchange(loader, nullptr)());
            if (offloaded.contains(i)) kept[i] = bytes;
        }
        Result<std::unique_ptr<Buffer>> buffer = devices_[device]->load(types[device][i], bytes);
        if (!buffer) return buffer.error().within(model.graph.inputs()[i].name);
        shards[device]->inputs[i] = *std::move(buffer);
        progress.update(loaded_bytes += devices_[device]->bytes_for(types[device][i], {}));
    }
    return kept;
}

Status Runtime::check_intact() const {
    SKIFF_TRY(damage_);
    for (const Remote* remote : remotes_)
        if (remote) SKIFF_TRY(remote->status());
    return {};
}

Status Runtime::recover(const std::function<Result<ModelGraph>()>& trace) {
    damage_ = check_intact();
    if (damage_) return {};
    static_cast<void>(finish());
    buckets_.clear();
    for (size_t device = 0; device < devices_.size(); device++) {
        if (!remotes_[device] || remotes_[device]->status()) continue;
        shards_[device].reset();
        SKIFF_TRY(remotes_[device]->reconnect());
    }
    SKIFF_ASSIGN(ModelGraph model, trace());
    SKIFF_TRY(load_shards(model));
    damage_ = {};
    return {};
}

// Plans keep addresses in the workspace, so they go with it.
Status Runtime::grow_workspace(int device, int64_t bytes) {
    SKIFF_TRY(finish());
    SKIFF_ASSIGN(std::unique_ptr<Buffer> workspace, devices_[device]->allocate(bytes));
    buckets_.clear();
    shards_[device]->workspace = std::move(workspace);
    workspace_bytes_[device] = bytes;
    return {};
}

Bindings Runtime::bind(const Stage& stage, const Bucket& bucket, Pass pass) const {
    const Shard& shard = *shards_[stage.device];
    const auto crossing = [&](size_t index) {
        return BufferRef{shard.exchange.get(), bucket.itinerary->crossings[index].offset};
    };
    Bindings bindings = {.workspace = {shard.workspace.get()}, .counts = {shard.step_data.get()}};
    for (const auto& [crosses, index] : stage.inputs) {
        if (crosses)
            bindings.inputs.push_back(crossing(index));
        else if (const std::optional<StepSource>& source = step_sources_[index])
            bindings.inputs.push_back({shard.step_data.get(), bucket.layout.offset(*source)});
        else if (shard.inputs[index])
            bindings.inputs.push_back({shard.inputs[index].get()});
        else
            bindings.inputs.push_back(experts_->memory_of(index));
    }
    for (const size_t index : stage.outputs) bindings.outputs.push_back(crossing(index));
    if (stage.gives_logits) bindings.outputs.push_back({shard.logits.get()});
    if (stage.gives_logits && pass != Pass::logits) bindings.outputs.push_back({shard.shortlists.get()});
    return bindings;
}

Role Runtime::role_for(const StepSize& size, Pass pass) const {
    if (pass == Pass::drafts) return Role::drafter;
    return least_streamed_tokens_ && size.tokens >= *least_streamed_tokens_ ? Role::streaming_model : Role::model;
}

Result<Runtime::Bucket*> Runtime::bucket(const Bounds& bounds, Pass pass, Role role) {
    const std::tuple key = {bounds, pass, role};
    if (const auto found = buckets_.find(key); found != buckets_.end()) return &found->second;

    const Itinerary& itinerary = *std::ranges::find(itineraries_, role, &Itinerary::role);
    Bucket made = {StepLayout(bounds, groups_), &itinerary};
    made.overlaps = pass != Pass::drafts && itinerary.visits_each_device_once();
    std::vector<bool> has_step_data(devices_.size());
    for (const Stage& stage : itinerary.stages) {
        const int device = stage.device;
        Graph graph = stage.graph;
        if (stage.gives_logits) made.logits_device = device;
        if (stage.gives_logits && pass != Pass::logits)
            graph.add_output(graph.apply(op::Shortlist{}, {graph.outputs().back()}));
        SKIFF_ASSIGN(std::unique_ptr<Plan> plan, compile(*devices_[device], graph, bounds));
        // The workspace was sized for the largest steps. A kernel for a size between may still want more scratch.
        if (const int64_t bytes = plan->schedule().workspace_bytes; bytes > workspace_bytes_[device])
            SKIFF_TRY(grow_workspace(device, bytes));
        const Shard& shard = *shards_[device];
        made.stages.push_back({&stage, shard.stream.get(), remotes_[device], shard.exchange.get(),
                               has_step_data[device] ? nullptr : shard.step_data.get(), std::move(plan)});
        has_step_data[device] = true;
    }
    for (BoundStage& bound : made.stages) bound.bindings = bind(*bound.stage, made, pass);
    return &buckets_.emplace(key, std::move(made)).first->second;
}

// Leaves the step in staged_, with the plan for steps of the size `room`.
Result<Runtime::Bucket*> Runtime::stage(std::span<const StepPart> parts, const StepSize& room, Pass pass) {
    SKIFF_TRY(damage_);
    staged_.size = size_of(parts);
    SKIFF_ASSIGN(Bucket * chosen, bucket(bucket_bounds(room, limits_), pass, role_for(room, pass)));
    const std::span<std::byte> staging = staging_->bytes();
    if (staged_bytes_ + chosen->layout.bytes() > std::ssize(staging)) SKIFF_TRY(finish());
    std::byte* data = staging.data() + staged_bytes_;
    chosen->layout.write(parts, data, staged_.parts);
    const std::span<const std::byte> last = staged_.parts.back();
    staged_bytes_ += round_up(last.data() - data + std::ssize(last), tensor_alignment);
    staged_.data = data;
    staged_.stages = chosen->stages;
    staged_.crossings = chosen->itinerary->crossings;
    logits_device_ = chosen->logits_device;
    return chosen;
}

Status Runtime::launch(std::span<const StepPart> parts, Pass pass) {
    const StepSize size = size_of(parts);
    // A prompt's steps need no hot experts, and the choice is best made when it has ended.
    if (experts_ && experts_->is_review_due() && role_for(size, pass) == Role::model) {
        SKIFF_TRY(finish());
        SKIFF_TRY(guard(experts_->review()));
    }
    if (experts_) experts_->note_step(size.tokens);
    SKIFF_ASSIGN(const Bucket* chosen, stage(parts, size, pass));
    return guard(pipeline_.start(staged_, chosen->overlaps));
}

Status Runtime::rehearse(const StepSize& size, Pass pass) {
    SKIFF_TRY(stage({}, size, pass));
    SKIFF_TRY(guard(pipeline_.start(staged_, false)));
    return finish();
}

Status Runtime::read(std::span<std::byte> destination, BufferRef source) {
    if (destination.empty()) return {};
    SKIFF_TRY(guard(pipeline_.enqueue_all()));
    SKIFF_TRY(guard(shards_[logits_device_]->stream->read(destination, source)));
    return finish();
}

Result<std::span<float>> Runtime::read_logits(int64_t first_row, int64_t rows) {
    const int64_t width = logits_type_.width(), offset = first_row * width * int64_t{sizeof(float)};
    const std::span<float> logits(reinterpret_cast<float*>(host_logits_->bytes().data() + offset), rows * width);
    SKIFF_TRY(read(std::as_writable_bytes(logits), {shards_[logits_device_]->logits.get(), offset}));
    return logits;
}

Result<std::span<const op::Shortlist::Entry>> Runtime::read_shortlists(int64_t rows) {
    using Entry = op::Shortlist::Entry;
    const std::span<std::byte> bytes = host_shortlists_->bytes().first(rows * shortlist_bytes(logits_type_));
    SKIFF_TRY(read(bytes, {shards_[logits_device_]->shortlists.get()}));
    return std::span(reinterpret_cast<const Entry*>(bytes.data()), bytes.size() / sizeof(Entry));
}

Result<std::vector<KernelTime>> Runtime::profile(std::span<const StepPart> parts) {
    SKIFF_TRY(finish());
    SKIFF_TRY(stage(parts, size_of(parts), Pass::logits));
    return pipeline_.profile(staged_);
}

// Earlier steps, which their callers took for done, may not have reached every device.
Status Runtime::guard(Status outcome) {
    if (outcome || devices_.size() == 1) return outcome;
    if (damage_) damage_ = outcome;
    for (const auto& shard : shards_)
        if (shard) static_cast<void>(shard->stream->finish());
    pipeline_.clear();
    return outcome;
}

Status Runtime::finish() {
    SKIFF_TRY(guard(pipeline_.enqueue_all()));
    for (const auto& shard : shards_)
        if (shard) SKIFF_TRY(guard(shard->stream->finish()));
    pipeline_.clear();
    staged_bytes_ = 0;
    return {};
}

}  // namespace skiff
