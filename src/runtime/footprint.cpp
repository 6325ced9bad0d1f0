#include "runtime/footprint.h"

#include <algorithm>
#include <set>

#include "device/compile.h"
#include "graph/replay.h"

namespace skiff {
namespace {

// By value id. A weight that is neither multiplied nor looked up has no Use, and stays plain.
std::vector<std::optional<Use>> weight_uses(const Graph& graph) {
    std::vector<std::optional<Use>> uses(graph.value_count());
    for (const Node& node : graph.nodes()) {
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

// By node.
std::vector<bool> nodes_of(const ModelGraph& model, Role role) {
    const std::vector<Node>& nodes = model.graph.nodes();
    const size_t first_drafting = model.draft ? model.draft->first_node : nodes.size();
    std::vector<bool> runs(nodes.size()), is_read(model.graph.value_count());
    for (size_t i = nodes.size(); i-- > 0;) {
        const bool feeds = std::ranges::any_of(nodes[i].outputs, [&](const Value& value) { return is_read[value.id]; });
        runs[i] = feeds || (i >= first_drafting) == (role == Role::drafter);
        for (const Value& input : nodes[i].inputs)
            if (runs[i] && input) is_read[input.id] = true;
    }
    return runs;
}

}  // namespace

int64_t Traffic::sequence_bytes(int64_t length) const {
    int64_t bytes = state_bytes + length * cache_bytes_per_token;
    for (const Window& window : windows) bytes += std::min(length, window.tokens) * window.bytes_per_token;
    return bytes;
}

Graph lay_out(const ModelGraph& model, const Device& device, const StepLimits& limits, Role role) {
    const std::vector<std::optional<Use>> uses = weight_uses(model.graph);
    const bool plain_caches = needs_plain_caches(device, model.graph);
    Graph graph;
    std::vector<Value> values(model.graph.value_count());
    for (size_t i = 0; i < model.sources.size(); i++) {
        const auto& [name, value] = model.graph.inputs()[i];
        TensorType type = value.type;
        if (const auto* paged = std::get_if<PageSource>(&model.sources[i])) {
            type.shape[0] = limits.pages[paged->group];
            if (!plain_caches && type.format != Format::f32 && paged->plane != CachePlane::rows)
                type.layout = device.layout_for(type, paged->plane == CachePlane::keys ? Use::keys : Use::values);
        } else if (std::holds_alternative<SlotSource>(model.sources[i])) {
            type.shape[0] = limits.slots;
        } else if (uses[value.id]) {
            type.layout = device.layout_for(type, *uses[value.id]);
        }
        values[value.id] = graph.input(name, std::move(type));
    }
    const std::vector<bool> runs = nodes_of(model, role);
    for (size_t index = 0; index < runs.size(); index++)
        if (runs[index]) replay(model.graph.nodes()[index], graph, values);
    for (const Value& output : role == Role::drafter ? std::vector{model.draft->logits} : model.graph.outputs())
        graph.add_output(values[output.id]);
    return graph;
}

Result<Storage> measure_storage(const ModelGraph& model, const Device& device) {
    const Graph graph = lay_out(model, device, {.pages = std::vector<int64_t>(model.groups.size(), 1), .slots = 1});
    SKIFF_TRY(graph.status());
    const std::vector<std::optional<Use>> uses = weight_uses(graph);
    const std::vector<int64_t> slices = slices_read(graph), chosen = tokens_chosen(graph);
    Storage storage = {.page_bytes = std::vector<int64_t>(model.groups.size())};
    for (size_t i = 0; i < model.sources.size(); i++) {
        const Value& value = graph.inputs()[i].value;
        const int64_t bytes = device.bytes_for(value.type, {});
        if (const auto* paged = std::get_if<PageSource>(&model.sources[i])) {
            storage.page_bytes[paged->group] += bytes;
            const auto [window, tokens_per_entry] = model.groups[paged->group];
            const int64_t reach = window > 0 ? window : chosen[value.id];
            const int64_t token_bytes = bytes / (page_tokens * tokens_per_entry);
            if (reach > 0)
                storage.traffic.windows.push_back({reach, token_bytes});
            else
                storage.traffic.cache_bytes_per_token += token_bytes;
        }
        if (std::holds_alternative<SlotSource>(model.sources[i])) storage.slot_bytes += bytes;
        if (!std::holds_alternative<WeightLoader>(model.sources[i])) continue;
        storage.weight_bytes += bytes;
        const int64_t read = uses[value.id] == Use::table ? 1 : slices[value.id];
        storage.traffic.weight_bytes += read > 0 ? bytes / value.type.size(0) * read : bytes;
    }
    storage.traffic.state_bytes = storage.slot_bytes;
    return storage;
}

int64_t shortlist_bytes(const TensorType& logits) {
    return op::Shortlist::segments(logits.width()) * op::Shortlist::kept * int64_t{sizeof(op::Shortlist::Entry)};
}

Result<WorkingMemory> measure_working_memory(const ModelGraph& model, const Device& device, const StepLimits& limits) {
    const Graph graph = lay_out(model, device, limits);
    SKIFF_TRY(graph.status());
    const auto bounds = [&](const StepSize& size) { return bucket_bounds(size, limits); };
    const Bounds largest = bounds({limits.tokens, limits.sequences, limits.outputs, limits.tokens});
    // Prompts need the most for values, and generation may need the most for its kernels' scratch.
    const std::set<Bounds> corners = {largest, bounds({limits.tokens, 1, 1, limits.tokens}), bounds({1, 1, 1, 1}),
                                      bounds({limits.sequences, limits.sequences, limits.sequences, 1})};
    WorkingMemory memory;
    for (const Bounds& corner : corners) {
        SKIFF_ASSIGN(const Schedule schedule, make_schedule(device, graph, corner));
        memory.workspace_bytes = std::max(memory.workspace_bytes, schedule.workspace_bytes);
    }
    if (model.draft) {
        const Graph drafter = lay_out(model, device, limits, Role::drafter);
        SKIFF_ASSIGN(const Schedule schedule, make_schedule(device, drafter, bounds({1, 1, 1, 1})));
        memory.workspace_bytes = std::max(memory.workspace_bytes, schedule.workspace_bytes);
    }
    const TensorType& logits = graph.outputs()[0].type;
    memory.total_bytes = memory.workspace_bytes + StepLayout(largest, model.groups).bytes() +
                         device.bytes_for(logits, largest) + largest.outputs * shortlist_bytes(logits);
    return memory;
}

}  // namespace skiff
