#include "runtime/placement.h"

#include <algorithm>

namespace skiff {

bool is_plane(const InputSource& source) {
    return std::holds_alternative<PageSource>(source) || std::holds_alternative<SlotSource>(source);
}

bool Placement::uses(int device) const { return std::ranges::find(nodes, device) != nodes.end(); }

std::optional<int64_t> Placement::least_streamed_tokens() const {
    std::optional<int64_t> tokens;
    for (const OffloadedBlock& block : offloaded)
        if (block.streamed) tokens = std::max(tokens.value_or(0), block.streamed->least_tokens);
    return tokens;
}

Result<Placement> place_nodes(const ModelGraph& model, std::span<const int> wishes, int devices) {
    const Graph& graph = model.graph;
    const std::vector<int> roots = memory_roots(graph);
    std::vector<int> input_of(graph.value_count(), -1), homes(graph.inputs().size(), any_device);
    for (int i = 0; i < std::ssize(graph.inputs()); i++) input_of[graph.inputs()[i].value.id] = i;

    Placement placement = {.holds = std::vector(devices, std::vector<bool>(homes.size()))};
    const auto first_wish = std::ranges::find_if(wishes, [](int wish) { return wish != any_device; });
    int device = first_wish == wishes.end() ? 0 : *first_wish;
    for (const Node& node : graph.nodes()) {
        const int wish = wishes[placement.nodes.size()];
        if (node.as<op::View>()) {
            placement.nodes.push_back(any_device);
            continue;
        }
        std::vector<int> read;
        for (const Value& value : node.inputs)
            if (value && input_of[roots[value.id]] >= 0) read.push_back(input_of[roots[value.id]]);
        const auto is_settled = [&](int input) { return is_plane(model.sources[input]) && homes[input] != any_device; };
        if (const auto plane = std::ranges::find_if(read, is_settled); plane != read.end())
            device = homes[*plane];
        else if (wish != any_device)
            device = wish;
        for (const int input : read) {
            if (is_settled(input) && homes[input] != device)
                return fail("{} would be needed on two devices: place its layer whole", graph.inputs()[input].name);
            homes[input] = device;
            placement.holds[device][input] = true;
        }
        placement.nodes.push_back(device);
    }
    // Saved states list every plane, read or not.
    for (size_t input = 0; input < homes.size(); input++)
        if (homes[input] == any_device) placement.holds[device][input] = true;
    return placement;
}

}  // namespace skiff
