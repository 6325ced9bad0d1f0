#include "engine/matrix_inputs.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "graph/replay.h"

namespace skiff {
namespace {

class Exposer {
public:
    explicit Exposer(ModelGraph& model) : model_(model), graph_(model.graph) {
        for (size_t i = 0; i < model.sources.size(); i++) {
            const auto* step = std::get_if<StepSource>(&model.sources[i]);
            if (step && step->input == StepInput::output_rows) output_rows_ = graph_.inputs()[i].value;
        }
    }

    // Where the value lies in a row.
    int64_t expose(const Value& x) {
        const auto [place, is_new] = places_.emplace(x.id, width_);
        if (!is_new) return place->second;
        const Value rows = flat(x);
        parts_.push_back(x.type.shape[0].symbol == Symbol::outputs ? rows : graph_.gather(rows, output_rows_));
        width_ += x.type.inner_elements();
        return place->second;
    }

    // No op turns integers into floats, but a product of 1 with experts that each hold their own number does.
    int64_t expose_experts(const Value& x, const Value& ids, int64_t experts) {
        if (const auto known = places_.find(ids.id); known != places_.end()) return known->second;
        std::vector<float> numbers(experts);
        std::iota(numbers.begin(), numbers.end(), 0.0f);
        const Value table = graph_.input("expert numbers", {Format::f32, {experts, 1, 1}});
        model_.sources.emplace_back(
            WeightLoader([numbers]() -> Result<SharedBytes> { return SharedBytes::adopt(numbers); }));
        const Value ones = graph_.map(Expression::operand(0) * 0.0f + 1.0f, {graph_.slice(flat(x), 1, 0, 1)});
        const Value chosen = graph_.apply(op::ExpertMatMul{}, {ones, table, ids});
        return places_[ids.id] = chosen ? expose(chosen) : 0;
    }

    // A few parts at a time, since a kernel can be given only so many buffers.
    Value join() {
        constexpr size_t fan_in = 6;
        while (parts_.size() > 1) {
            std::vector<Value> joined;
            for (auto first = parts_.begin(); first != parts_.end();) {
                const auto end = first + std::min<ptrdiff_t>(fan_in, parts_.end() - first);
                joined.push_back(end - first == 1 ? *first : graph_.concat({first, end}, 1));
                first = end;
            }
            parts_ = std::move(joined);
        }
        return parts_[0];
    }

private:
    Value flat(const Value& x) { return graph_.view(x, {x.type.shape[0], x.type.inner_elements()}); }

    ModelGraph& model_;
    Graph& graph_;
    Value output_rows_;
    std::map<int, int64_t> places_;
    std::vector<Value> parts_;
    int64_t width_ = 0;
};

// The same inputs and nodes, with one other output.
Graph with_only_output(const Graph& graph, const Value& output) {
    Graph copy;
    std::vector<Value> values(graph.value_count());
    for (const auto& [name, value] : graph.inputs()) values[value.id] = copy.input(name, value.type);
    for (const Node& node : graph.nodes()) replay(node, copy, values);
    copy.add_output(values[output.id]);
    return copy;
}

}  // namespace

Result<std::vector<MatrixInputs>> expose_matrix_inputs(TracedModel& traced, const ModelFile& file, bool with_output) {
    Graph& graph = traced.model.graph;
    // The parts of a joined weight are named NAME[0] and so on, and meet the same input.
    std::map<int, const StoredTensor*> weights;
    for (const auto& [name, value] : graph.inputs()) {
        const StoredTensor* tensor = file.find(name.ends_with("[0]") ? name.substr(0, name.size() - 3) : name);
        if (tensor && (with_output || name.starts_with("blk."))) weights[value.id] = tensor;
    }

    Exposer exposer(traced.model);
    std::vector<MatrixInputs> found;
    for (const Node& node : std::vector(graph.nodes())) {
        if (!node.as<op::MatMul>() && !node.as<op::ExpertMatMul>() && !node.as<op::HeadMatMul>()) continue;
        const Value &x = node.inputs[0], &weight = node.inputs[1];
        const auto stored = weights.find(weight.id);
        if (stored == weights.end() || stored->second->shape.back() != x.type.width()) continue;
        const StoredTensor& tensor = *stored->second;
        MatrixInputs inputs = {tensor.name, x.type.width(), tensor.shape.size() == 3 ? tensor.shape[0] : 1};
        if (x.type.rank() == 3) inputs.uses = x.type.size(1), inputs.stride = inputs.columns;
        inputs.first = exposer.expose(x);
        if (node.as<op::ExpertMatMul>()) {
            const Value& ids = node.inputs[op::ExpertMatMul::ids];
            inputs.uses = ids.type.width();
            inputs.experts_at = exposer.expose_experts(x, ids, inputs.matrices);
        }
        found.push_back(std::move(inputs));
    }
    if (found.empty()) return fail("the model has no weight matrices");
    const Value output = exposer.join();
    SKIFF_TRY(graph.status());
    if (!traced.vocabulary_size) traced.vocabulary_size = graph.outputs()[0].type.width();
    graph = with_only_output(graph, output);
    return found;
}

}  // namespace skiff
