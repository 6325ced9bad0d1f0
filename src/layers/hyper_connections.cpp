#include "layers/hyper_connections.h"

namespace skiff {
namespace {

int64_t count_of(const Value& streams) { return streams ? streams.type.size(1) : 1; }

Value flatten(Graph& graph, const Value& streams) {
    return streams ? graph.view(streams, {streams.type.shape[0], streams.type.inner_elements()}) : Value{};
}

Value project_streams(ModelBuilder& model, const std::string& name, const Value& streams, int64_t width,
                      float epsilon) {
    const Value normed = model.graph().apply(op::Norm{epsilon}, {flatten(model.graph(), streams)});
    return linear(model, name + "_fn", normed, width);
}

// `hidden` is the low-rank projection of the normalized streams.
Value gated_mean(ModelBuilder& model, const std::string& name, const Value& normed, const Value& hidden) {
    Graph& graph = model.graph();
    const float share = 1 / static_cast<float>(count_of(normed));
    const Expression mean = Expression::operand(0) * share;
    const Value gates =
        linear(model, name + "_up", graph.map(mean * sigmoid(mean), {hidden}), count_of(normed) * width_of(normed));
    return graph.apply(op::GatedSum{share}, {normed, graph.view(gates, normed.type.shape)});
}

}  // namespace

Value open_streams(ModelBuilder& model, const Value& x) {
    const int64_t count = size_up_to(model, "hyper_connection.count", op::HyperWeights::max_streams);
    Graph& graph = model.graph();
    return graph.broadcast(graph.view(x, {Symbol::tokens, 1, width_of(x)}), {Symbol::tokens, count, width_of(x)});
}

Value output_streams(ModelBuilder& model, const Value& streams) {
    const Value rows = output_rows(model, flatten(model.graph(), streams));
    return rows ? model.graph().view(rows, {rows.type.shape[0], count_of(streams), width_of(streams)}) : Value{};
}

Value norm_streams(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon) {
    Graph& graph = model.graph();
    const int64_t count = count_of(streams), width = width_of(streams);
    const Value weight = graph.view(model.vector(name + ".weight", count * width), {count, width});
    return graph.map(Expression::operand(0) * Expression::operand(1),
                     {graph.apply(op::Norm{epsilon}, {streams}), weight});
}

HyperConnection connect_by_sinkhorn(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon) {
    const op::HyperWeights mixing = {
        .streams = count_of(streams),
        .iterations = size_up_to(model, "hyper_connection.sinkhorn_iterations", op::HyperWeights::max_iterations),
        .epsilon = model.number("hyper_connection.epsilon")};
    const int64_t width = (2 + mixing.streams) * mixing.streams;
    const std::vector<Value> weights = model.graph().apply_all(
        mixing, {project_streams(model, name, streams, width, epsilon), model.vector(name + "_scale.weight", 3),
                 model.vector(name + "_base.weight", width)});
    if (!model.ok()) return {};
    return {model.graph().apply(op::WeightedSum{}, {streams, weights[op::HyperWeights::reads]}), streams,
            weights[op::HyperWeights::writes], weights[op::HyperWeights::carries]};
}

Value join_by_weights(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon) {
    const int64_t count = count_of(streams);
    const Expression logit = Expression::operand(0) * Expression::operand(1) + Expression::operand(2);
    const Value reads =
        model.graph().map(sigmoid(logit) + model.number("hyper_connection.epsilon"),
                          {project_streams(model, name, streams, count, epsilon),
                           model.vector(name + "_scale.weight", 1), model.vector(name + "_base.weight", count)});
    return model.graph().apply(op::WeightedSum{}, {streams, reads});
}

HyperConnection connect_by_gates(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon) {
    Graph& graph = model.graph();
    const int64_t count = count_of(streams), rank = model.size("hyper_connection.low_rank");
    const Value normed = norm_streams(model, name + "_norm", streams, epsilon), rows = flatten(graph, normed);
    const Value hidden = linear(model, name + "_down", rows, rank),
                logits = linear(model, name + "_inject", rows, count);
    const Value writes = graph.map(2 * sigmoid(Expression::operand(0) / static_cast<float>(count)), {logits});
    return {gated_mean(model, name, normed, hidden), streams, writes};
}

Value join_by_gates(ModelBuilder& model, const std::string& name, const Value& streams, float epsilon) {
    const Value normed = norm_streams(model, name + "_norm", streams, epsilon);
    const int64_t rank = model.size("hyper_connection.low_rank");
    return gated_mean(model, name, normed, linear(model, name + "_down", flatten(model.graph(), normed), rank));
}

}  // namespace skiff
