#include "runtime/stages.h"

#include <algorithm>
#include <map>
#include <set>

#include "device/arena.h"

namespace skiff {
namespace {

// By node: whether it leads to the result, or to a write that is this role's.
std::vector<bool> nodes_of(const ModelGraph& model, Role role, const Value& result) {
    const std::vector<Node>& nodes = model.graph.nodes();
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
    }

    void add(const Node& node, int device) {
        if (node.as<op::View>()) {
            views_[node.outputs[0].id] = &node;
            return;
        }
        if (stages_.empty() || stages_.back().device != device) {
            stages_.push_back({device});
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

    Result<Itinerary> finish(const Value& result, const Bounds& largest) && {
        const size_t last = made_in_[roots_[result.id]];
        stages_[last].graph.add_output(find(result, last));
        stages_[last].gives_logits = true;
        for (const Stage& stage : stages_) SKIFF_TRY(stage.graph.status());

        Arena arena;
        for (size_t stage = 0; stage < stages_.size(); stage++) {
            for (const size_t made : stages_[stage].outputs) {
                const TensorType& type = crossings_[made].type;
                crossings_[made].offset = arena.take(stored_bytes(type.format, type.elements(largest)));
            }
            for (const auto& [crosses, index] : stages_[stage].inputs)
                if (crosses && journeys_[index].last_reader == stage) arena.give_back(crossings_[index].offset);
        }
        return Itinerary{std::move(stages_), std::move(crossings_), arena.size()};
    }

private:
    struct Journey {
        std::set<int> devices;  // that have the value
        size_t last_reader = 0;
    };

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

    Value receive(const Value& value, size_t stage) {
        Stage &maker = stages_[made_in_[value.id]], &reader = stages_[stage];
        const auto [place, is_new] = crossing_of_.emplace(value.id, crossings_.size());
        const size_t index = place->second;
        if (is_new) {
            crossings_.push_back({value.type});
            journeys_.push_back({{maker.device}});
            maker.outputs.push_back(index);
            maker.graph.add_output(values_[made_in_[value.id]][value.id]);
        }
        Journey& journey = journeys_[index];
        journey.last_reader = stage;
        if (journey.devices.insert(reader.device).second) {
            if (journey.devices.size() == 2) maker.sent.push_back(index);
            reader.received.push_back(index);
        }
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
    std::set<int> seen;
    return std::ranges::all_of(stages, [&](const Stage& stage) { return seen.insert(stage.device).second; });
}

Result<Itinerary> cut_into_stages(const ModelGraph& model, const Placement& placement,
                                  std::span<const std::vector<TensorType>> types, const Bounds& largest, Role role) {
    SKIFF_TRY(model.graph.status());
    const Value& result = role == Role::drafter ? model.draft->logits : model.graph.outputs()[0];
    const std::vector<bool> runs = nodes_of(model, role, result);
    StageCutter cutter(model.graph, types);
    for (size_t i = 0; i < runs.size(); i++)
        if (runs[i]) cutter.add(model.graph.nodes()[i], placement.nodes[i]);
    return std::move(cutter).finish(result, largest);
}

}  // namespace skiff
