#include "runtime/stages.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "device/arena.h"

namespace skiff {
namespace {

// The model's, with the streamed experts' sums read in place of the others.
Graph streaming_graph(const ModelGraph& model, const Placement& placement) {
    std::map<int, Value> streamed_sums;
    for (const OffloadedBlock& block : placement.offloaded)
        if (block.streamed) streamed_sums[block.sum.id] = block.streamed->sum;
    std::vector<Node> nodes = model.graph.nodes();
    for (Node& node : nodes)
        for (Value& input : node.inputs)
            if (const auto found = streamed_sums.find(input.id); found != streamed_sums.end()) input = found->second;
    Graph graph = model.graph;
    graph.set_nodes(std::move(nodes));
    return graph;
}

// By the node that they must precede.
std::map<size_t, Errand> errands_of(const Placement& placement) {
    std::map<size_t, Errand> errands;
    for (size_t index = 0; index < placement.offloaded.size(); index++) {
        const OffloadedBlock& block = placement.offloaded[index];
        if (block.hot) errands[block.hot->first_node] = {index};
        for (int half = 0; block.streamed && half < 2; half++)
            errands[block.streamed->first_nodes[half]] = {index, half};
    }
    return errands;
}

// By node: whether it leads to the result, or to a write that is this role's.
std::vector<bool> nodes_of(const ModelGraph& model, const Graph& graph, Role role, const Value& result) {
    const std::vector<Node>& nodes = graph.nodes();
    const size_t first_drafting = model.draft ? model.draft->first_node : nodes.size();
    std::vector<bool> runs(nodes.size()), is_read(model.graph.value_count());
    is_read[result.id] = true;
    for (size_t i = nodes.size(); i-- > 0;) {
        const bool feeds = std::ranges::any_of(nodes[i].outputs, [&](const Value& value) { return is_read[value.id]; });
        runs[i] = feeds || (writes_in_place(nodes[i]) && (i >= first_drafting) == (role == Role::drafter));
        for (const Value& input : nodes[i].inputs)
            if (runs[i] && input) is_read[input.id] = true;
    }
    return runs;
}

struct Turn {
    int wave, device;
    size_t node;
};

struct Order {
    std::vector<Turn> turns;
    std::map<int, Errand> errands;  // by wave
};

// The order in which the nodes run. Each device keeps that of the graph, and so of its writes in place.
Order order_nodes(const Graph& graph, const Placement& placement, const std::vector<bool>& runs) {
    const std::map<size_t, Errand> errands = errands_of(placement);
    const std::vector<int> roots = memory_roots(graph);
    std::vector<std::optional<Turn>> makers(graph.value_count());
    std::vector<int> waves(placement.devices());  // by device: the earliest that is still open
    Order order;
    std::vector<Turn>& turns = order.turns;
    for (size_t i = 0; i < runs.size(); i++) {
        const int device = placement.nodes[i];
        if (const auto errand = errands.find(i); runs[i] && errand != errands.end()) {
            std::ranges::fill(waves, std::ranges::max(waves) + 1);
            order.errands[waves[0]] = errand->second;
        }
        if (!runs[i] || device == any_device) continue;
        if (!placement.side_by_side && !turns.empty() && turns.back().device != device)
            waves[device] = turns.back().wave + 1;
        for (const Value& input : graph.nodes()[i].inputs) {
            const std::optional<Turn> maker = input ? makers[roots[input.id]] : std::nullopt;
            if (!maker || (maker->device == device && !placement.joint_sums.contains(i))) continue;
            // What the maker does next need not hold the reader up.
            for (const int side : {device, maker->device}) waves[side] = std::max(waves[side], maker->wave + 1);
        }
        turns.push_back({waves[device], device, i});
        for (const Value& output : graph.nodes()[i].outputs) makers[output.id] = turns.back();
    }
    // The CPU's launches return only when they are done, so in a wave its cold experts come last.
    const auto is_hot = [](const OffloadedBlock& block) { return block.hot.has_value(); };
    const auto hot = std::ranges::find_if(placement.offloaded, is_hot);
    const int last = hot == placement.offloaded.end() ? any_device : placement.nodes[hot->hot->first_node];
    std::ranges::stable_sort(turns, {},
                             [&](const Turn& turn) { return std::tuple(turn.wave, turn.device == last, turn.device); });
    return order;
}

class StageCutter {
public:
    StageCutter(const Graph& graph, std::span<const std::vector<TensorType>> types)
        : graph_(graph),
          types_(types),
          roots_(memory_roots(graph)),
          input_of_(graph.value_count(), -1),
          made_in_(graph.value_count()),
          views_(graph.value_count()) {
        for (int i = 0; i < std::ssize(graph.inputs()); i++) input_of_[graph.inputs()[i].value.id] = i;
        for (const Node& node : graph.nodes())
            if (node.as<op::View>()) views_[node.outputs[0].id] = &node;
    }

    // Its terms lie at one place on their devices, where the sum then replaces them.
    void add_joint_sum(const Node& sum) {
        const auto [place, is_new] = crossing_of_.emplace(sum.inputs[0].id, crossings_.size());
        const size_t index = crossing_of_[sum.outputs[0].id] = place->second;
        if (!is_new) return;
        crossings_.push_back({sum.outputs[0].type});
        journeys_.push_back({.awaits_sum = true});
        for (const Value& term : sum.inputs) give(term, index);
    }

    void add(const Node& node, const Turn& turn) {
        if (stages_.empty() || stages_.back().device != turn.device || stages_.back().wave != turn.wave) {
            stages_.push_back({turn.device, turn.wave});
            values_.emplace_back();
        }
        const size_t stage = stages_.size() - 1;
        std::vector<Value> inputs = node.inputs;
        for (Value& input : inputs)
            if (input) input = find(input, stage);
        const std::vector<Value> outputs = stages_[stage].graph.apply_all(node.op, std::move(inputs));
        for (size_t i = 0; i < outputs.size(); i++) {
            values_[stage][node.outputs[i].id] = outputs[i];
            made_in_[node.outputs[i].id] = stage;
        }
    }

    // For the latest stage.
    void add_errand(Errand errand, const OffloadedBlock& block) {
        if (block.hot && errand.half.value_or(0) == 0) errand.ids = show_to_host(block.ids);
        if (!errand.half) errand.mix = show_to_host(block.mix);
        stages_.back().errand = errand;
    }

    Result<Itinerary> finish(Role role, const Value& result, const Bounds& largest) && {
        const size_t last = made_in_[roots_[result.id]];
        stages_[last].graph.add_output(find(result, last));
        stages_[last].gives_logits = true;
        for (const Stage& stage : stages_) SKIFF_TRY(stage.graph.status());

        const int64_t exchange_bytes = place_crossings(largest);
        return Itinerary{role, std::move(stages_), std::move(crossings_), exchange_bytes};
    }

private:
    struct Journey {
        std::set<int> devices;  // that have the value
        std::optional<size_t> last_reader;
        bool awaits_sum = false, reaches_host = false;
    };

    // A place is used again only in a later wave, when the host has waited for its transfers.
    int64_t place_crossings(const Bounds& largest) {
        Arena arena;
        std::set<size_t> placed, finished;
        std::vector<std::vector<size_t>> last_read(stages_.size());
        for (size_t index = 0; index < journeys_.size(); index++)
            if (const std::optional<size_t> reader = journeys_[index].last_reader) last_read[*reader].push_back(index);
        for (size_t stage = 0; stage < stages_.size(); stage++) {
            if (stage > 0 && stages_[stage].wave != stages_[stage - 1].wave)
                for (const size_t index : std::exchange(finished, {})) arena.give_back(crossings_[index].offset);
            for (const size_t made : stages_[stage].outputs) {
                const TensorType& type = crossings_[made].type;
                if (placed.insert(made).second)
                    crossings_[made].offset = arena.take(stored_bytes(type.format, type.elements(largest)));
            }
            for (const size_t index : last_read[stage]) finished.insert(index);
        }
        return arena.size();
    }

    void give(const Value& value, size_t crossing) {
        Stage& maker = stages_[made_in_[value.id]];
        maker.outputs.push_back(crossing);
        maker.graph.add_output(values_[made_in_[value.id]][value.id]);
        journeys_[crossing].devices.insert(maker.device);
    }

    // What stands for a value of the model in a stage.
    Value find(const Value& value, size_t stage) {
        std::map<int, Value>& known = values_[stage];
        if (const auto found = known.find(value.id); found != known.end()) return found->second;
        Graph& graph = stages_[stage].graph;
        if (const Node* view = views_[value.id])
            return known[value.id] = graph.apply(view->op, {find(view->inputs[op::View::x], stage)});
        // What an earlier stage wrote in place is in the plane itself.
        const int input = input_of_[roots_[value.id]];
        if (input < 0) return known[value.id] = receive(value, stage);
        stages_[stage].inputs.push_back({false, static_cast<size_t>(input)});
        return known[value.id] = graph.input(graph_.inputs()[input].name, types_[stages_[stage].device][input]);
    }

    // That of a value which the latest stage needs.
    size_t crossing_for(const Value& value) {
        const auto [place, is_new] = crossing_of_.emplace(value.id, crossings_.size());
        if (is_new) {
            crossings_.push_back({value.type});
            journeys_.emplace_back();
            give(value, place->second);
        }
        journeys_[place->second].last_reader = stages_.size() - 1;
        return place->second;
    }

    size_t show_to_host(const Value& value) {
        const size_t index = crossing_for(value);
        if (!std::exchange(journeys_[index].reaches_host, true)) stages_[made_in_[value.id]].sent.push_back(index);
        return index;
    }

    Value receive(const Value& value, size_t stage) {
        Stage& reader = stages_[stage];
        const size_t index = crossing_for(value);
        if (std::exchange(journeys_[index].awaits_sum, false)) reader.reduced.push_back(index);
        if (journeys_[index].devices.insert(reader.device).second) reader.received.push_back(show_to_host(value));
        reader.inputs.push_back({true, index});
        return reader.graph.input(fmt::format("crossing.{}", index), value.type);
    }

    const Graph& graph_;
    std::span<const std::vector<TensorType>> types_;
    // By value id.
    std::vector<int> roots_, input_of_;
    std::vector<size_t> made_in_;
    std::vector<const Node*> views_;
    std::map<int, size_t> crossing_of_;

    std::vector<Stage> stages_;
    std::vector<std::map<int, Value>> values_;  // by stage, then by the model's id
    std::vector<Crossing> crossings_;
    std::vector<Journey> journeys_;
};

}  // namespace

bool Itinerary::visits_each_device_once() const {
    std::set<int> devices, waves;
    return std::ranges::all_of(stages, [&](const Stage& stage) {
        return devices.insert(stage.device).second && waves.insert(stage.wave).second;
    });
}

Result<Itinerary> cut_into_stages(const ModelGraph& model, const Placement& placement,
                                  std::span<const std::vector<TensorType>> types, const Bounds& largest, Role role) {
    SKIFF_TRY(model.graph.status());
    const Value& result = role == Role::drafter ? model.draft->logits : model.graph.outputs()[0];
    const Graph streaming = role == Role::streaming_model ? streaming_graph(model, placement) : Graph();
    const Graph& graph = role == Role::streaming_model ? streaming : model.graph;
    auto [turns, errands] = order_nodes(graph, placement, nodes_of(model, graph, role, result));
    StageCutter cutter(graph, types);
    for (const Turn& turn : turns) {
        const Node& node = graph.nodes()[turn.node];
        if (placement.joint_sums.contains(turn.node))
            cutter.add_joint_sum(node);
        else
            cutter.add(node, turn);
        if (const auto errand = errands.extract(turn.wave))
            cutter.add_errand(errand.mapped(), placement.offloaded[errand.mapped().block]);
    }
    return std::move(cutter).finish(role, result, largest);
}

}  // namespace skiff
