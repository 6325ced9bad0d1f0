#include "graph/gradient.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/arrays/linear_scan.h"
#include "graph/arrays/softmax.h"
#include "graph/passes.h"

namespace skiff {
namespace {

using arrays::Array;
using arrays::in0;
using arrays::in1;
using arrays::in2;
using arrays::map;

// A node, and the derivative by its result.
struct Backward {
    Graph& graph;
    const Node& node;
    Array flow;

    Array in(int slot) const { return {graph, node.inputs[slot]}; }
    Array out() const { return {graph, node.outputs[0]}; }
};

// Each gives the derivative by one input, or an absent array for zero.

Array adjoint(const op::View& /*view*/, const Backward& back, int /*slot*/) { return back.flow; }

Array adjoint(const op::Copy& copy, const Backward& back, int slot) {
    const Array x = back.in(slot);
    arrays::Sizes once = back.flow.sizes();
    op::Copy walk = copy;
    walk.axes.insert(walk.axes.begin(), x.axes()[0]);
    for (size_t axis = 0; axis < once.size(); axis++)
        if (walk.axes[axis].stride == 0) once[axis] = walk.axes[axis].size = 1;
    return back.flow.sum_to(once).folded(walk, x.sizes());
}

Array adjoint(const op::Fold& fold, const Backward& back, int slot) {
    return arrays::apply(back.graph, fold.copy, {back.flow}, back.in(slot).sizes());
}

Array adjoint(const op::Concat& concat, const Backward& back, int slot) {
    int64_t first = 0;
    for (int earlier = 0; earlier < slot; earlier++) first += back.in(earlier).size(concat.axis);
    return back.flow.slice(concat.axis, first, back.in(slot).size(concat.axis));
}

Array adjoint(const op::Elementwise& elementwise, const Backward& back, int slot) {
    const std::optional<Expression> slope = elementwise.expression.derivative(slot);
    if (!slope) return {};
    std::vector<Array> operands;
    operands.reserve(back.node.inputs.size() + 1);
    for (const Value& input : back.node.inputs) operands.emplace_back(back.graph, input);
    const Expression flow = Expression::operand(static_cast<int>(operands.size()));
    operands.push_back(back.flow);
    return (*slope == 1 ? back.flow : map(*slope * flow, operands)).sum_to(back.in(slot).sizes());
}

Array adjoint(const op::Sum& /*sum*/, const Backward& back, int slot) {
    return back.flow.broadcast(back.in(slot).sizes());
}

Array adjoint(const op::Maximum& /*maximum*/, const Backward& back, int slot) {
    const Array is_greatest = map(equal(in0, in1), {back.in(slot), back.out()});
    return map(where(in0, in1 / in2, 0), {is_greatest, back.flow, is_greatest.sum({-1})});
}

Array adjoint(const op::Gather& gather, const Backward& back, int /*slot*/) {
    return back.flow.scatter_add(0, back.in(gather.indices).floats(), back.in(gather.table).size(0));
}

Array adjoint(const op::Take& take, const Backward& back, int slot) {
    return slot == take.x ? back.flow.scatter_add(1, back.in(take.indices), back.in(take.x).size(1)) : Array();
}

Array adjoint(const op::ScatterAdd& scatter, const Backward& back, int slot) {
    return slot == scatter.x ? back.flow.take(1, back.in(scatter.indices)) : Array();
}

Array adjoint(const op::Sort& /*sort*/, const Backward& /*back*/, int /*slot*/) { return {}; }

Array adjoint(const op::Rope& rope, const Backward& back, int slot) {
    if (slot != rope.x) back.graph.set_error(fail("rope has no gradient by its frequencies"));
    return arrays::apply(back.graph, rope, {back.flow, back.in(rope.positions), back.in(rope.frequencies).map(0 - in0)},
                         back.flow.sizes());
}

Array adjoint(const op::Hadamard& rotation, const Backward& back, int slot) {
    const Array x = back.in(slot);
    return arrays::apply(back.graph, op::Hadamard{rotation.block, x.size(-1)}, {back.flow}, x.sizes());
}

// flow[T, N] times weight[N, K]. Looking rows up works in any format and layout, and a run of them bounds the memory.
Array times_rows(const Array& flow, const Array& weight) {
    constexpr int64_t run_elements = 1 << 24;
    Graph& graph = flow.graph();
    const int64_t rows = weight.size(0), run = std::max<int64_t>(1, run_elements / weight.size(1));
    Array total;
    for (int64_t first = 0; first < rows && graph.status(); first += run) {
        const int64_t count = std::min(run, rows - first);
        const Array places = to_integers(arrays::iota(graph, rows).slice(0, first, count));
        const Array part = arrays::apply(graph, op::Gather{}, {weight, places}, {count, weight.size(1)});
        const Array term = linear(flow.slice(1, first, count), part.swap_axes(0, 1));
        total = total ? map(in0 + in1, {total, term}) : term;
    }
    return total;
}

Array adjoint(const op::MatMul& product, const Backward& back, int slot) {
    if (slot == product.x) return times_rows(back.flow, back.in(product.weight));
    return linear(back.flow.swap_axes(0, 1), back.in(product.x).swap_axes(0, 1));
}

Array adjoint(const op::HeadMatMul& product, const Backward& back, int slot) {
    if (slot == product.x) return linear_by_head(back.flow, back.in(product.weight).floats().swap_axes(1, 2));
    return linear_by_head(back.flow.swap_axes(0, 2), back.in(product.x).permute({1, 2, 0})).swap_axes(0, 1);
}

Array adjoint(const op::ExpertMatMul& product, const Backward& back, int slot) {
    const Array x = back.in(product.x), weight = back.in(product.weight), ids = back.in(product.ids);
    const int64_t tokens = ids.size(0), used = ids.size(1);
    if (slot == product.x)
        return arrays::apply(back.graph, op::ExpertMatMul{}, {back.flow, weight.floats().swap_axes(1, 2), ids},
                             {tokens, used, x.size(-1)})
            .sum_to({tokens, x.rank() == 3 ? used : 1, x.size(-1)});
    // Each slot's flow, in the rows of its expert and zero in the others.
    const Array is_chosen =
        map(equal(in0, in1), {ids.floats().reshape({tokens * used, 1}), arrays::iota(back.graph, weight.size(0))});
    const Array flow = back.flow.rows().swap_axes(0, 1);
    if (slot == product.bias) return linear(is_chosen.swap_axes(0, 1), flow);
    const Array rows = x.reshape({tokens, x.rank() == 3 ? used : 1, x.size(-1)}).broadcast({tokens, used, x.size(-1)});
    const Array chosen = is_chosen.swap_axes(0, 1).reshape({weight.size(0), 1, tokens * used});
    return linear(map(in0 * in1, {chosen, flow}), rows.rows().swap_axes(0, 1));
}

// The weights that the node gives, from the experts that it has chosen.
Value routing_weights(Graph& graph, const Node& node) {
    using op::Route;
    const Route& route = *node.as<Route>();
    const Array logits(graph, node.inputs[Route::x]), ids = Array(graph, node.outputs[Route::ids]).floats();
    Array weights = (route.scoring == Route::softmax ? softmax(logits, 1) : logits).take(1, ids);
    if (route.scoring == Route::late_softmax) weights = softmax(weights, 1);
    if (route.scoring == Route::sigmoid) weights = weights.map(sigmoid(in0));
    if (route.scoring == Route::sqrt_softplus) weights = weights.map(sqrt(softplus(in0)));
    if (route.normalize) weights = map(in0 / max(in1, Route::min_sum), {weights, weights.sum({1})});
    if (const Array factors(graph, node.inputs[Route::factors]); factors)
        weights = map(in0 * in1, {weights, factors.take(0, ids.reshape({ids.elements()})).reshape(ids.sizes())});
    return weights.map(in0 * route.scale).value();
}

class Differentiator {
public:
    Differentiator(Graph& graph, std::span<const Array> wanted) : graph_(graph) {
        for (const Array& value : wanted) varying_.insert(value.value().id);
    }

    void add_flow(const Value& value, const Array& flow) {
        const Array shaped = flow.reshape(Array(graph_, value).sizes());
        Array& total = flows_[value.id];
        total = total ? map(in0 + in1, {total, shaped}) : shaped;
    }

    Array flow_of(const Array& value) {
        const Array& flow = flows_[value.value().id];
        return flow ? flow.reshape(value.sizes()) : arrays::full(graph_, value.sizes(), 0);
    }

    void run_back(size_t first, size_t end) {
        for (size_t i = first; i < end; i++) {
            const Node& node = graph_.nodes()[i];
            if (std::ranges::none_of(node.inputs, [&](const Value& input) { return varying_.contains(input.id); }))
                continue;
            for (const Value& output : node.outputs)
                if (output.type.format != Format::i32) varying_.insert(output.id);
        }
        // A copy of each, since the list grows meanwhile.
        for (size_t i = end; i-- > first && graph_.status();) pass_through(Node(graph_.nodes()[i]));
    }

private:
    void pass_through(const Node& node) {
        const auto has_flow = [&](const Value& output) { return flows_.contains(output.id); };
        const auto varies = [&](const Value& input) { return varying_.contains(input.id); };
        const auto output = std::ranges::find_if(node.outputs, has_flow);
        if (output == node.outputs.end() || std::ranges::none_of(node.inputs, varies)) return;
        if (node.as<op::LinearScan>()) return pass_through_scan(node);
        const Backward back = {graph_, node, flows_[output->id]};

        const size_t first = graph_.nodes().size();
        if (const Value again = node.as<op::Route>() ? routing_weights(graph_, node) : expand(graph_, node)) {
            const size_t end = graph_.nodes().size();
            add_flow(again, back.flow);
            return run_back(first, end);
        }
        for (int slot = 0; slot < std::ssize(node.inputs) && graph_.status(); slot++) {
            if (!varies(node.inputs[slot])) continue;
            const auto by_kind = [&](const auto& kind) {
                if constexpr (requires { adjoint(kind, back, slot); }) return adjoint(kind, back, slot);
                graph_.set_error(fail("{} has no gradient", kind.name));
                return Array();
            };
            if (const Array flow = std::visit(by_kind, node.op)) add_flow(node.inputs[slot], flow);
        }
    }

    // Both outputs may have a flow, and all inputs share the work.
    void pass_through_scan(const Node& node) {
        const Array flow = flow_of(Array(graph_, node.outputs[op::LinearScan::result]));
        const Array state_flow = flow_of(Array(graph_, node.outputs[op::LinearScan::last_state]));
        const std::vector<Array> adjoints = arrays::linear_scan_adjoints(node.inputs, flow, state_flow);
        for (size_t slot = 0; slot < adjoints.size() && graph_.status(); slot++)
            if (varying_.contains(node.inputs[slot].id)) add_flow(node.inputs[slot], adjoints[slot]);
    }

    Graph& graph_;
    std::set<int> varying_;
    std::map<int, Array> flows_;
};

}  // namespace

std::vector<Array> gradients(const Array& result, const Array& seed, std::span<const Array> wanted) {
    Graph& graph = result.graph();
    Differentiator differentiator(graph, wanted);
    const size_t end = graph.nodes().size();
    differentiator.add_flow(result.value(), seed);
    differentiator.run_back(0, end);
    std::vector<Array> found;
    for (const Array& value : wanted) found.push_back(differentiator.flow_of(value));
    return found;
}

}  // namespace skiff
