#include "device/compile.h"

#include <numeric>

#include "device/arena.h"
#include "device/remote.h"
#include "graph/passes.h"

namespace skiff {
namespace {

// Views and in-place results live in the memory of an earlier value, their root.
struct Lifetimes {
    std::vector<int> root;      // by value
    std::vector<int> last_use;  // by root: a node's index
};

Result<Lifetimes> find_lifetimes(const Graph& graph) {
    Lifetimes lives = {std::vector<int>(graph.value_count()), std::vector<int>(graph.value_count(), -1)};
    std::iota(lives.root.begin(), lives.root.end(), 0);
    // Each write in place starts a new version of its root, and values of older versions are gone.
    std::vector<int> version(graph.value_count()), root_version(graph.value_count());
    for (int index = 0; index < std::ssize(graph.nodes()); index++) {
        const Node& node = graph.nodes()[index];
        for (const Value& input : node.inputs) {
            if (!input) continue;
            const int root = lives.root[input.id];
            if (version[input.id] != root_version[root])
                return fail("{} reads a cache as it was before a write", op_name(node.op));
            lives.last_use[root] = index;
        }
        for (int i = 0; i < std::ssize(node.outputs); i++) {
            const int id = node.outputs[i].id;
            if (const auto slot = aliased_input(node, i)) lives.root[id] = lives.root[node.inputs[*slot].id];
            const int root = lives.root[id];
            if (root != id && writes_in_place(node)) root_version[root]++;
            version[id] = root_version[root];
            lives.last_use[root] = index;
        }
    }
    return lives;
}

// By root. Inputs and outputs lie where the caller binds them.
Result<std::vector<Location>> bound_locations(const Graph& graph, const Lifetimes& lives) {
    std::vector<Location> locations(graph.value_count());
    for (int64_t i = 0; i < std::ssize(graph.inputs()); i++)
        locations[graph.inputs()[i].value.id] = {Location::input, i};
    for (int64_t i = 0; i < std::ssize(graph.outputs()); i++) {
        Location& location = locations[lives.root[graph.outputs()[i].id]];
        if (location.space != Location::absent) return fail("output {} is an input or another output", i);
        location = {Location::output, i};
    }
    return locations;
}

Error unsupported(const Device& device, const Node& node) {
    std::string operands;
    for (const Value& input : node.inputs)
        if (input) operands += (operands.empty() ? "" : ", ") + to_string(input.type);
    return fail("{} has no kernel for {} of {}", device.description(), op_name(node.op), operands);
}

}  // namespace

BufferRef Location::resolve(const Bindings& bindings) const {
    switch (space) {
        case input: return bindings.inputs[position];
        case output: return bindings.outputs[position];
        case workspace: return bindings.workspace + position;
        case absent: break;
    }
    return {};
}

bool needs_plain_caches(const Device& device, const Graph& graph) {
    const auto lacks_layout = [&](const Value& plane, Use use) {
        return plane && is_quantized(plane.type.format) && device.layout_for(plane.type, use) == Layout::plain;
    };
    return std::ranges::any_of(graph.nodes(), [&](const Node& node) {
        return node.as<op::Attention>() && (lacks_layout(node.inputs[op::Attention::keys], Use::keys) ||
                                            lacks_layout(node.inputs[op::Attention::values], Use::values));
    });
}

Layout filters_layout_in(const Device& device, const Graph& graph, const Value& filters, const Bounds& bounds) {
    const Layout layout = device.layout_for(filters.type, Use::filters);
    const auto takes_layout = [&](Node node) {
        bool reads_them = false;
        for (Value& input : node.inputs) {
            if (input.id != filters.id) continue;
            input.type.layout = layout;
            reads_them = true;
        }
        return !reads_them || (node.as<op::Convolution>() && device.select(node, bounds));
    };
    return layout != Layout::plain && std::ranges::all_of(graph.nodes(), takes_layout) ? layout : Layout::plain;
}

Result<Schedule> make_schedule(const Device& device, Graph graph, const Bounds& bounds) {
    SKIFF_TRY(graph.status());
    const Claims claims = [&](const Node& node) { return device.select(node, bounds).has_value(); };
    fuse(graph, claims);
    decompose(graph, claims);
    SKIFF_TRY(graph.status());
    SKIFF_ASSIGN(const Lifetimes lives, find_lifetimes(graph));
    SKIFF_ASSIGN(std::vector<Location> locations, bound_locations(graph, lives));

    Schedule schedule = {bounds};
    Arena arena;
    for (int index = 0; index < std::ssize(graph.nodes()); index++) {
        const Node& node = graph.nodes()[index];
        if (!node.as<op::View>()) {
            std::optional<Kernel> kernel = device.select(node, bounds);
            if (!kernel) return unsupported(device, node);
            Step step = {node, *std::move(kernel)};
            for (const Value& input : node.inputs)
                step.inputs.push_back(input ? locations[lives.root[input.id]] : Location{});
            for (const Value& output : node.outputs) {
                Location& location = locations[lives.root[output.id]];
                if (location.space == Location::absent)
                    location = {Location::workspace, arena.take(device.bytes_for(output.type, bounds))};
                step.outputs.push_back(location);
            }
            if (step.kernel.scratch_bytes > 0) {
                step.scratch = {Location::workspace, arena.take(step.kernel.scratch_bytes)};
                arena.give_back(step.scratch.position);
            }
            schedule.steps.push_back(std::move(step));
        }
        for (const auto* values : {&node.inputs, &node.outputs}) {
            for (const Value& value : *values) {
                if (!value) continue;
                const int root = lives.root[value.id];
                if (lives.last_use[root] == index && locations[root].space == Location::workspace)
                    arena.give_back(locations[root].position);
            }
        }
    }
    schedule.workspace_bytes = arena.size();
    return schedule;
}

Result<int64_t> measure_workspace(const Device& device, const Graph& graph, const Bounds& bounds) {
    if (const auto* remote = dynamic_cast<const Remote*>(&device)) return remote->measure_workspace(graph, bounds);
    SKIFF_ASSIGN(const Schedule schedule, make_schedule(device, graph, bounds));
    return schedule.workspace_bytes;
}

Result<std::unique_ptr<Plan>> compile(Device& device, const Graph& graph, const Bounds& bounds) {
    if (auto* remote = dynamic_cast<Remote*>(&device)) return remote->compile(graph, bounds);
    SKIFF_ASSIGN(Schedule schedule, make_schedule(device, graph, bounds));
    return device.instantiate(std::move(schedule));
}

}  // namespace skiff
