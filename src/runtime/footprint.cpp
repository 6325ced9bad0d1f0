#include "runtime/footprint.h"

#include <algorithm>
#include <set>

#include "device/compile.h"
#include "device/remote.h"
#include "runtime/expert_cache.h"

namespace skiff {
namespace {

// By value id. A weight that is neither multiplied nor looked up has no Use, and stays plain.
std::vector<std::optional<Use>> weight_uses(const PlacedModel& placed, int device) {
    const Graph& graph = placed.model.graph;
    std::vector<std::optional<Use>> uses(graph.value_count());
    for (size_t i = 0; i < graph.nodes().size(); i++) {
        const Node& node = graph.nodes()[i];
        if (placed.placement.nodes[i] != device) continue;
        if (node.as<op::MatMul>()) uses[node.inputs[op::MatMul::weight].id] = Use::matrix;
        if (node.as<op::ExpertMatMul>()) uses[node.inputs[op::ExpertMatMul::weight].id] = Use::experts;
        if (node.as<op::HeadMatMul>()) uses[node.inputs[op::HeadMatMul::weight].id] = Use::heads;
        if (node.as<op::NgramEmbedding>()) uses[node.inputs[op::NgramEmbedding::table].id] = Use::table;
        if (!node.as<op::Gather>()) continue;
        std::optional<Use>& use = uses[node.inputs[op::Gather::table].id];
        use = use.value_or(Use::table);
    }
    return uses;
}

// By value id: the most tokens whose entries one token reads of a plane, or 0 unless it chooses among them.
std::vector<int64_t> tokens_chosen(const Graph& graph) {
    using op::SparseAttention;
    std::vector<int64_t> tokens(graph.value_count());
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
        if (node->as<op::CacheWrite>()) tokens[node->inputs[op::CacheWrite::cache].id] = tokens[node->outputs[0].id];
        const auto* attention = node->as<SparseAttention>();
        if (!attention || !node->inputs[SparseAttention::chosen]) continue;
        const int64_t entries = node->inputs[SparseAttention::chosen].type.width() * attention->run;
        for (const int slot : {SparseAttention::keys, SparseAttention::values})
            if (node->inputs[slot]) tokens[node->inputs[slot].id] = entries * attention->tokens_per_entry;
    }
    return tokens;
}

// By value id: the slices along a weight's first axis that one token reads, or 0 for all of them.
std::vector<int64_t> slices_read(const Graph& graph) {
    std::vector<int64_t> slices(graph.value_count());
    for (const Node& node : graph.nodes()) {
        if (node.as<op::Route>() && node.inputs[op::Route::table]) slices[node.inputs[op::Route::table].id] = 1;
        if (!node.as<op::ExpertMatMul>()) continue;
        for (const int slot : {op::ExpertMatMul::weight, op::ExpertMatMul::bias})
            if (node.inputs[slot]) slices[node.inputs[slot].id] = node.inputs[op::ExpertMatMul::ids].type.width();
    }
    return slices;
}

}  // namespace

int64_t Traffic::sequence_bytes(int64_t length) const {
    int64_t bytes = state_bytes + length * cache_bytes_per_token;
    for (const Window& window : windows) bytes += std::min(length, window.tokens) * window.bytes_per_token;
    return bytes;
}

void Traffic::add(const Traffic& other) {
    weight_bytes += other.weight_bytes;
    cache_bytes_per_token += other.cache_bytes_per_token;
    state_bytes += other.state_bytes;
    windows.insert(windows.end(), other.windows.begin(), other.windows.end());
}

std::vector<TensorType> lay_out(const PlacedModel& placed, int device, const StepLimits& limits) {
    const ModelGraph& model = placed.model;
    const Device& holder = *placed.devices[device];
    const std::vector<std::optional<Use>> uses = weight_uses(placed, device);
    const bool plain_caches = needs_plain_caches(holder, model.graph);
    std::vector<TensorType> types;
    for (size_t i = 0; i < model.sources.size(); i++) {
        const Value& value = model.graph.inputs()[i].value;
        TensorType& type = types.emplace_back(value.type);
        if (const auto* paged = std::get_if<PageSource>(&model.sources[i])) {
            type.shape[0] = limits.pages[paged->group];
            if (!plain_caches && type.format != Format::f32 && paged->plane != CachePlane::rows)
                type.layout = holder.layout_for(type, paged->plane == CachePlane::keys ? Use::keys : Use::values);
        } else if (std::holds_alternative<SlotSource>(model.sources[i])) {
            type.shape[0] = limits.slots;
        } else if (uses[value.id]) {
            type.layout = holder.layout_for(type, *uses[value.id]);
        }
    }
    return types;
}

Bounds largest_bounds(const StepLimits& limits) {
    return bucket_bounds({limits.tokens, limits.sequences, limits.outputs, limits.tokens}, limits);
}

Result<std::vector<Itinerary>> make_itineraries(const PlacedModel& placed, const StepLimits& limits) {
    std::vector<std::vector<TensorType>> types(placed.devices.size());
    for (int device = 0; device < std::ssize(types); device++) {
        if (placed.placement.uses(device)) types[device] = lay_out(placed, device, limits);
        SKIFF_TRY(check_reachable(*placed.devices[device]));
    }
    std::vector<Itinerary> itineraries;
    for (const Role role : {Role::model, Role::streaming_model, Role::drafter}) {
        if (role == Role::streaming_model && !placed.placement.least_streamed_tokens()) continue;
        if (role == Role::drafter && !placed.model.draft) continue;
        SKIFF_ASSIGN(Itinerary itinerary,
                     cut_into_stages(placed.model, placed.placement, types, largest_bounds(limits), role));
        itineraries.push_back(std::move(itinerary));
    }
    return itineraries;
}

Result<Storage> measure_storage(const PlacedModel& placed, int device) {
    const ModelGraph& model = placed.model;
    SKIFF_TRY(model.graph.status());
    const std::vector<TensorType> types =
        lay_out(placed, device, {.pages = std::vector<int64_t>(model.groups.size(), 1), .slots = 1});
    const std::vector<std::optional<Use>> uses = weight_uses(placed, device);
    const std::vector<int64_t> slices = slices_read(model.graph), chosen = tokens_chosen(model.graph);
    Storage storage = {.reserve_unit = placed.devices[device]->memory_overhead().reserve_unit};
    for (size_t i = 0; i < model.sources.size(); i++) {
        if (!placed.placement.holds[device][i]) continue;
        const Value& value = model.graph.inputs()[i].value;
        const int64_t bytes = placed.devices[device]->bytes_for(types[i], {});
        if (const auto* paged = std::get_if<PageSource>(&model.sources[i])) {
            storage.planes.push_back({paged->group, bytes});
            const auto [window, tokens_per_entry] = model.groups[paged->group];
            const int64_t reach = window > 0 ? window : chosen[value.id];
            const int64_t token_bytes = bytes / (page_tokens * tokens_per_entry);
            if (reach > 0)
                storage.traffic.windows.push_back({reach, token_bytes});
            else
                storage.traffic.cache_bytes_per_token += token_bytes;
        }
        if (std::holds_alternative<SlotSource>(model.sources[i])) {
            storage.planes.push_back({std::nullopt, bytes});
            storage.traffic.state_bytes += bytes;
        }
        const auto* offloaded = std::get_if<ExpertSource>(&model.sources[i]);
        if (offloaded && *offloaded == ExpertSource::hot_weights) storage.weight_bytes += bytes;
        if (!std::holds_alternative<WeightLoader>(model.sources[i])) continue;
        storage.weight_bytes += bytes;
        const int64_t read = uses[value.id] == Use::table ? 1 : slices[value.id];
        storage.traffic.weight_bytes += read > 0 ? bytes / value.type.size(0) * read : bytes;
    }
    SKIFF_TRY(check_reachable(*placed.devices[device]));
    return storage;
}

int64_t shortlist_bytes(const TensorType& logits) {
    return op::Shortlist::segments(logits.width()) * op::Shortlist::kept * int64_t{sizeof(op::Shortlist::Entry)};
}

StepBuffers measure_step_buffers(const PlacedModel& placed, int device, std::span<const Itinerary> itineraries,
                                 const StepLimits& limits) {
    const Bounds largest = largest_bounds(limits);
    const TensorType& logits = placed.model.graph.outputs()[0].type;
    StepBuffers buffers = {StepLayout(largest, placed.model.groups).bytes()};
    for (const Itinerary& itinerary : itineraries) {
        buffers.exchange = std::max(buffers.exchange, itinerary.exchange_bytes);
        for (const Stage& stage : itinerary.stages) {
            if (stage.device != device || !stage.gives_logits) continue;
            buffers.logits = placed.devices[device]->bytes_for(logits, largest);
            buffers.shortlists = largest.outputs * shortlist_bytes(logits);
        }
    }
    return buffers;
}

Result<WorkingMemory> measure_working_memory(const PlacedModel& placed, int device,
                                             std::span<const Itinerary> itineraries, const StepLimits& limits) {
    const auto bounds = [&](const StepSize& size) { return bucket_bounds(size, limits); };
    // Prompts need the most for values, and generation may need the most for its kernels' scratch.
    const std::set<Bounds> usual = {largest_bounds(limits), bounds({limits.tokens, 1, 1, limits.tokens}),
                                    bounds({1, 1, 1, 1}),
                                    bounds({limits.sequences, limits.sequences, limits.sequences, 1})};
    const std::set<Bounds> small = {bounds({1, 1, 1, 1})};
    WorkingMemory memory;
    for (const Itinerary& itinerary : itineraries) {
        const std::set<Bounds>& corners = itinerary.role == Role::drafter ? small : usual;
        for (const Stage& stage : itinerary.stages) {
            if (stage.device != device) continue;
            for (const Bounds& corner : corners) {
                SKIFF_ASSIGN(const int64_t bytes, measure_workspace(*placed.devices[device], stage.graph, corner));
                memory.workspace_bytes = std::max(memory.workspace_bytes, bytes);
            }
        }
    }
    const auto [step_data, exchange, logits, shortlists] = measure_step_buffers(placed, device, itineraries, limits);
    memory.total_bytes = memory.workspace_bytes + step_data + exchange + logits + shortlists +
                         measure_expert_buffers(placed, device, limits).total() +
                         placed.devices[device]->memory_overhead().loading_bytes;
    return memory;
}

}  // namespace skiff
