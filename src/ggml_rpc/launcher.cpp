#include "ggml_rpc/launcher.h"

#include <algorithm>

#include "device/compile.h"
#include "remote/graph_coding.h"
#include "remote/validation.h"

namespace skiff::ggml_rpc {
namespace {

// Beyond so many, those that no program holds are dropped.
constexpr size_t max_plans = 2048;

// Offsets in the buffers for transfers.
struct TransferPlaces {
    std::vector<int64_t> inputs, outputs;
    int64_t inputs_end = 0, end = tensor_alignment;  // the counts come first

    TransferPlaces(const Device& device, const Segment& segment) {
        const Bounds bounds = segment.bounds();
        const auto take = [&](const Value& value) {
            return std::exchange(end, end + round_up(device.bytes_for(value.type, bounds), tensor_alignment));
        };
        for (size_t i = 0; i < segment.inputs.size(); i++)
            inputs.push_back(segment.inputs[i].mirror ? 0 : take(segment.graph.inputs()[i].value));
        inputs_end = end;
        for (const Value& output : segment.graph.outputs()) outputs.push_back(take(output));
    }
};

}  // namespace

void Launcher::begin_program() {
    size_t count = 0;
    for (auto& [key, variants] : plans_) {
        variants.taken = 0;
        count += variants.plans.size();
    }
    if (count <= max_plans) return;
    for (auto& [key, variants] : plans_)
        std::erase_if(variants.plans, [](const auto& plan) { return plan.use_count() == 1; });
    std::erase_if(plans_, [](const auto& entry) { return entry.second.plans.empty(); });
}

Result<std::shared_ptr<Plan>> Launcher::compile(const Segment& segment) {
    const Bounds bounds = segment.bounds();
    remote::Writer key;
    remote::write_graph(key, segment.graph);
    remote::write_bounds(key, bounds);
    Variants& variants = plans_[std::string(reinterpret_cast<const char*>(key.bytes.data()), key.bytes.size())];
    if (variants.taken == variants.plans.size()) {
        SKIFF_TRY(remote::check_graph(lease_.device(), segment.graph, bounds));
        SKIFF_ASSIGN(std::unique_ptr<Plan> plan, skiff::compile(lease_.device(), segment.graph, bounds));
        variants.plans.push_back(std::move(plan));
        compilations_++;
    }
    return variants.plans[variants.taken++];
}

Status Launcher::make_room(int64_t transfer_bytes, int64_t workspace_bytes) {
    if (transfer_bytes > transfer_bytes_) {
        transfers_.reset();
        staging_.reset();
        transfer_bytes_ = 0;
        SKIFF_ASSIGN(transfers_, lease_.allocate(transfer_bytes));
        SKIFF_ASSIGN(staging_, lease_.device().allocate_host(transfer_bytes));
        transfer_bytes_ = transfer_bytes;
    }
    if (!workspace_ || workspace_bytes > workspace_bytes_) {
        workspace_.reset();
        SKIFF_ASSIGN(workspace_, lease_.allocate(std::max(workspace_bytes, tensor_alignment)));
        workspace_bytes_ = workspace_bytes;
    }
    return {};
}

Status Launcher::run(const Segment& segment, Plan& plan, Mirrors& mirrors) {
    const TransferPlaces places(lease_.device(), segment);
    SKIFF_TRY(make_room(places.end, plan.schedule().workspace_bytes));
    const std::span<std::byte> staged = staging_->bytes();
    for (size_t i = 0; i < segment.inputs.size(); i++) {
        const Segment::Input& input = segment.inputs[i];
        const Status ready =
            input.mirror ? input.mirror->refresh(lease_, input.image) : input.fill(&staged[places.inputs[i]]);
        if (!ready) return ready.error().within(input.reader);
    }

    Bindings bindings = {.workspace = {workspace_.get()}, .counts = {transfers_.get()}};
    for (size_t i = 0; i < segment.inputs.size(); i++) {
        const Mirror* mirror = segment.inputs[i].mirror.get();
        bindings.inputs.push_back({mirror ? mirror->buffer() : transfers_.get(), places.inputs[i]});
    }
    for (const int64_t offset : places.outputs) bindings.outputs.push_back({transfers_.get(), offset});
    const std::array<int32_t, symbol_count> counts = {static_cast<int32_t>(segment.tokens), 1, 1,
                                                      static_cast<int32_t>(segment.pages)};
    store_unaligned(&staged[bindings.counts.offset], counts);

    Stream& stream = lease_.stream();
    SKIFF_TRY(stream.write({transfers_.get()}, staged.first(places.inputs_end)));
    SKIFF_TRY(stream.launch(plan, bindings));
    for (size_t i = 0; i < segment.stores.size(); i++) {
        const int64_t bytes = segment.stores[i].target.elements() * sizeof(float);
        SKIFF_TRY(stream.read(staged.subspan(places.outputs[i], bytes), bindings.outputs[i]));
    }
    SKIFF_TRY(lease_.finish());
    for (size_t i = 0; i < segment.stores.size(); i++) {
        write_floats(reinterpret_cast<const float*>(&staged[places.outputs[i]]), segment.stores[i].target);
        mirrors.note_write(segment.stores[i].target);
    }
    return {};
}

}  // namespace skiff::ggml_rpc
