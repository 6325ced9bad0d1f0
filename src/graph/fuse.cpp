#include <algorithm>

#include "graph/passes.h"

namespace skiff {
namespace {

using op::ExpertMatMul;
using op::MatMul;
using op::Route;

// Nodes as a set that patterns may edit freely; sorted() puts them back in order.
class Rewriter {
public:
    Rewriter(const Graph& graph, const Claims& claims)
        : claims_(claims),
          nodes_(graph.nodes().begin(), graph.nodes().end()),
          producers_(graph.value_count(), none),
          consumers_(graph.value_count()) {
        for (int index = 0; index < size(); index++) link(index);
        for (const Value& output : graph.outputs()) consumers_[output.id].push_back(graph_output);
    }

    static constexpr int none = -1, graph_output = -2;

    int size() const { return static_cast<int>(nodes_.size()); }
    const Node& operator[](int index) const { return *nodes_[index]; }

    template <class Kind>
    const Kind* get(int index) const {
        return index >= 0 && nodes_[index] ? nodes_[index]->as<Kind>() : nullptr;
    }

    bool is_graph_input(const Value& value) const { return producers_[value.id] == none; }
    std::vector<int> consumers(const Value& value) const { return consumers_[value.id]; }
    int only_consumer(const Value& value) const {
        return consumers_[value.id].size() == 1 ? consumers_[value.id][0] : none;
    }
    // The node that computes `value`, if the value has only the `uses` that a fusion covers, and so may vanish in it.
    int private_producer(const Value& value, size_t uses = 1) const {
        return value && consumers_[value.id].size() == uses ? producers_[value.id] : none;
    }

    bool accepts(const Node& fused) const { return check(fused.op, fused.inputs) && claims_(fused); }

    // Puts `fused` in place of the nodes `parts`, at the first one's index, if it is valid and the device claims it.
    // Callers name first a part that follows every producer of the fused node's inputs. Otherwise sorted() would pull
    // those forward, and with them perhaps a cache write past an earlier read.
    bool replace(const std::vector<int>& parts, Node fused) {
        if (!accepts(fused)) return false;
        for (const int index : parts) {
            for (const Value& input : nodes_[index]->inputs)
                if (input) std::erase(consumers_[input.id], index);
            nodes_[index].reset();
        }
        nodes_[parts[0]] = std::move(fused);
        link(parts[0]);
        return true;
    }

    // The nodes that an output or a cache depends on, each after its producers and otherwise in the old order.
    std::vector<Node> sorted() const {
        std::vector<bool> needed(size()), placed(size());
        for (int index = 0; index < size(); index++)
            if (nodes_[index] && has_effect(*nodes_[index])) walk(index, needed, [](int) {});
        std::vector<Node> order;
        for (int index = 0; index < size(); index++)
            if (needed[index]) walk(index, placed, [&](int done) { order.push_back(*nodes_[done]); });
        return order;
    }

private:
    void link(int index) {
        for (const Value& input : nodes_[index]->inputs)
            if (input) consumers_[input.id].push_back(index);
        for (const Value& output : nodes_[index]->outputs) producers_[output.id] = index;
    }

    bool has_effect(const Node& node) const {
        return writes_in_place(node) || std::ranges::any_of(node.outputs, [&](const Value& output) {
                   return std::ranges::count(consumers_[output.id], graph_output) > 0;
               });
    }

    // Visits the unseen ancestors of `root`, then the root. A stack of its own, because graphs are deep.
    void walk(int root, std::vector<bool>& seen, const std::function<void(int)>& visit) const {
        for (std::vector<int> stack = {root}; !stack.empty();) {
            const int index = stack.back();
            const auto& inputs = nodes_[index]->inputs;
            const auto unseen = std::ranges::find_if(inputs, [&](const Value& input) {
                return input && !is_graph_input(input) && !seen[producers_[input.id]];
            });
            if (unseen != inputs.end()) {
                stack.push_back(producers_[unseen->id]);
                continue;
            }
            stack.pop_back();
            if (!seen[index]) visit(index);
            seen[index] = true;
        }
    }

    const Claims& claims_;
    std::vector<std::optional<Node>> nodes_;
    std::vector<int> producers_;
    std::vector<std::vector<int>> consumers_;
};

bool is_addition(const Rewriter& nodes, int index) {
    const auto* elementwise = nodes.get<op::Elementwise>(index);
    return elementwise && elementwise->expression == Expression::operand(0) + Expression::operand(1);
}

// Folds the addition that follows a product into `slot`. The type check decides whether the addend fits there.
void fuse_addend(Rewriter& nodes, int index, int slot) {
    Node fused = nodes[index];
    const int sum = nodes.only_consumer(fused.outputs[0]);
    if (fused.outputs.size() > 1 || fused.inputs[slot] || !is_addition(nodes, sum)) return;
    const auto& operands = nodes[sum].inputs;
    fused.inputs[slot] = operands[operands[0].id == fused.outputs[0].id ? 1 : 0];
    fused.outputs = nodes[sum].outputs;
    nodes.replace({sum, index}, std::move(fused));
}

void fuse_bias(Rewriter& nodes, int index) { fuse_addend(nodes, index, MatMul::bias); }
void fuse_residual(Rewriter& nodes, int index) { fuse_addend(nodes, index, MatMul::residual); }

// Products of one input, such as Q, K and V.
void fuse_siblings(Rewriter& nodes, int index) {
    const Value x = nodes[index].inputs[MatMul::x];
    for (const int sibling : nodes.consumers(x)) {
        if (sibling == index || !nodes.get<MatMul>(sibling) || nodes[sibling].outputs.size() > 1) continue;
        const Node& other = nodes[sibling];
        const Value &weight = other.inputs[MatMul::weight], &bias = other.inputs[MatMul::bias];
        Node fused = nodes[index];
        const int count = MatMul::weight_count(fused.inputs);
        // A computed operand could depend on the other product, which would close a cycle.
        const auto computed = [&](const Value& input) {
            return input && input.id != x.id && !nodes.is_graph_input(input);
        };
        if (count == MatMul::max_weights || other.inputs[MatMul::x].id != x.id ||
            std::ranges::any_of(other.inputs, computed) || std::ranges::any_of(fused.inputs, computed))
            continue;
        fused.inputs[MatMul::weight + count] = weight;
        fused.inputs[MatMul::bias + count] = bias;
        fused.outputs.push_back(other.outputs[0]);
        nodes.replace({index, sibling}, std::move(fused));
    }
}

void fuse_activation(Rewriter& nodes, int index) {
    Node fused = nodes[index];
    const int next = nodes.only_consumer(fused.outputs[0]);
    const auto* activation = nodes.get<op::Activation>(next);
    if (!activation) return;
    const Value &x = nodes[next].inputs[op::Activation::x], &up = nodes[next].inputs[op::Activation::up];
    if (fused.outputs.size() != (up ? 2 : 1) || nodes.only_consumer(fused.outputs.back()) != next) return;
    if (x.id != fused.outputs[0].id) {
        std::swap(fused.inputs[MatMul::weight], fused.inputs[MatMul::weight + 1]);
        std::swap(fused.inputs[MatMul::bias], fused.inputs[MatMul::bias + 1]);
    }
    std::get<MatMul>(fused.op).activation = *activation;
    fused.outputs = nodes[next].outputs;
    nodes.replace({index, next}, std::move(fused));
}

void fuse_norm(Rewriter& nodes, int index) {
    Node fused = nodes[index];
    const int previous = nodes.private_producer(fused.inputs[MatMul::x]);
    const auto* norm = nodes.get<op::Norm>(previous);
    if (!norm) return;
    std::get<MatMul>(fused.op).norm = *norm;
    fused.inputs[MatMul::x] = nodes[previous].inputs[op::Norm::x];
    fused.inputs[MatMul::norm_weight] = nodes[previous].inputs[op::Norm::weight];
    fused.inputs[MatMul::norm_bias] = nodes[previous].inputs[op::Norm::bias];
    nodes.replace({index, previous}, std::move(fused));
}

// The router's product, with its bias if it has one.
void fuse_router(Rewriter& nodes, int index) {
    Node fused = nodes[index];
    std::vector<int> parts = {index, nodes.private_producer(fused.inputs[Route::x])};
    if (is_addition(nodes, parts.back())) {
        const std::vector<Value>& terms = nodes[parts.back()].inputs;
        fused.inputs[Route::router_bias] = terms[1];
        parts.push_back(nodes.private_producer(terms[0]));
    }
    if (!nodes.get<MatMul>(parts.back())) return;
    fused.inputs[Route::x] = nodes[parts.back()].inputs[MatMul::x];
    fused.inputs[Route::router] = nodes[parts.back()].inputs[MatMul::weight];
    nodes.replace(parts, std::move(fused));
}

void fuse_expert_activation(Rewriter& nodes, int index) {
    const std::vector<Value>& operands = nodes[index].inputs;
    std::vector<int> parts = {index, nodes.private_producer(operands[op::Activation::x])};
    const auto is_plain_product = [&](int part) { return nodes.get<ExpertMatMul>(part) && !is_fused(nodes[part]); };
    if (!is_plain_product(parts[1])) return;
    Node fused = nodes[parts[1]];
    if (operands[op::Activation::up]) {
        parts.push_back(nodes.private_producer(operands[op::Activation::up]));
        if (!is_plain_product(parts[2])) return;
        const std::vector<Value>& up = nodes[parts[2]].inputs;
        for (const int slot : {ExpertMatMul::x, ExpertMatMul::ids})
            if (up[slot].id != fused.inputs[slot].id) return;
        fused.inputs[ExpertMatMul::up_weight] = up[ExpertMatMul::weight];
        fused.inputs[ExpertMatMul::up_bias] = up[ExpertMatMul::bias];
    }
    std::get<ExpertMatMul>(fused.op).activation = *nodes.get<op::Activation>(index);
    fused.outputs = nodes[index].outputs;
    nodes.replace(parts, std::move(fused));
}

void fuse_sum_residual(Rewriter& nodes, int index) { fuse_addend(nodes, index, op::WeightedSum::residual); }

void fuse_expert_sum(Rewriter& nodes, int index) {
    const Node& sum = nodes[index];
    const int product = nodes.private_producer(sum.inputs[op::WeightedSum::x]);
    if (!nodes.get<ExpertMatMul>(product)) return;
    Node fused = nodes[product];
    fused.inputs[ExpertMatMul::mix] = sum.inputs[op::WeightedSum::mix];
    fused.inputs[ExpertMatMul::residual] = sum.inputs[op::WeightedSum::residual];
    fused.outputs = sum.outputs;
    nodes.replace({index, product}, std::move(fused));
}

// The node `reader` with the norm as its first step, if it is of this kind and reads the norm only as its x.
template <class Kind>
std::optional<Node> with_norm(const Rewriter& nodes, int reader, const Node& norm) {
    if (!nodes.get<Kind>(reader) || nodes.get<Kind>(reader)->norm) return std::nullopt;
    Node fused = nodes[reader];
    const int id = norm.outputs[0].id;
    if (fused.inputs[Kind::x].id != id || std::ranges::count(fused.inputs, id, &Value::id) > 1) return std::nullopt;
    std::get<Kind>(fused.op).norm = *norm.as<op::Norm>();
    fused.inputs[Kind::x] = norm.inputs[op::Norm::x];
    fused.inputs[Kind::norm_weight] = norm.inputs[op::Norm::weight];
    return fused;
}

// The norm before a mixture has several readers. If one needed its result, the others would only repeat the work.
void fuse_mixture_norm(Rewriter& nodes, int index) {
    const Node& norm = nodes[index];
    const std::vector<int> readers = nodes.consumers(norm.outputs[0]);
    const auto is_dense = [&](int reader) { return nodes.get<MatMul>(reader) != nullptr; };
    if (norm.inputs[op::Norm::bias] || std::ranges::all_of(readers, is_dense)) return;
    std::vector<Node> fused;
    for (const int reader : readers) {
        std::optional<Node> node = with_norm<MatMul>(nodes, reader, norm);
        if (!node) node = with_norm<Route>(nodes, reader, norm);
        if (!node) node = with_norm<ExpertMatMul>(nodes, reader, norm);
        if (!node || !nodes.accepts(*node)) return;
        fused.push_back(*std::move(node));
    }
    for (size_t i = 0; i < readers.size(); i++) nodes.replace({readers[i]}, std::move(fused[i]));
}

void fuse_output_rotation(Rewriter& nodes, int index) {
    Node fused = nodes[index];
    const int next = nodes.only_consumer(fused.outputs[0]);
    const auto* rotation = nodes.get<op::Hadamard>(next);
    if (!rotation) return;
    std::get<op::Attention>(fused.op).output_rotation = *rotation;
    fused.outputs = nodes[next].outputs;
    nodes.replace({index, next}, std::move(fused));
}

void fuse_attention_inputs(Rewriter& nodes, int index) {
    using Prepare = op::PrepareAttention;
    const std::vector<Value> attention = nodes[index].inputs;
    const int key_write = nodes.private_producer(attention[op::Attention::keys]);
    const int value_write = nodes.private_producer(attention[op::Attention::values]);
    if (!nodes.get<op::CacheWrite>(key_write) || !nodes.get<op::CacheWrite>(value_write)) return;
    const auto &keys = nodes[key_write].inputs, &values = nodes[value_write].inputs;
    if (keys[op::CacheWrite::slots].id != values[op::CacheWrite::slots].id) return;
    const bool guided = static_cast<bool>(keys[op::CacheWrite::queries]);
    if (values[op::CacheWrite::queries] ||
        (guided && keys[op::CacheWrite::queries].id != attention[op::Attention::queries].id))
        return;

    std::vector<int> parts = {key_write, value_write};
    std::vector<Value> inputs(Prepare::input_count);
    // Walks back from `heads` through the steps that may precede it. Values, with no norm slot, are only rotated.
    const auto take_steps = [&](Value heads, Prepare::Input slot, std::optional<Prepare::Input> norm_slot) {
        Prepare::Steps steps;
        int previous = nodes.private_producer(heads, guided && slot == Prepare::queries ? 2 : 1);
        const auto take = [&] {
            parts.push_back(previous);
            heads = nodes[previous].inputs[0];
            previous = nodes.private_producer(heads);
        };
        if (const auto* rotation = nodes.get<op::Hadamard>(previous)) {
            steps.rotation = *rotation;
            take();
        }
        if (const auto* rope = nodes.get<op::Rope>(previous); rope && norm_slot) {
            const auto& operands = nodes[previous].inputs;
            if (!inputs[Prepare::positions] ||
                (inputs[Prepare::positions].id == operands[op::Rope::positions].id &&
                 inputs[Prepare::frequencies].id == operands[op::Rope::frequencies].id)) {
                inputs[Prepare::positions] = operands[op::Rope::positions];
                inputs[Prepare::frequencies] = operands[op::Rope::frequencies];
                steps.rope = *rope;
                take();
            }
        }
        if (const auto* norm = nodes.get<op::Norm>(previous); norm && norm_slot && !norm->centered) {
            const auto& operands = nodes[previous].inputs;
            if (operands[op::Norm::weight] && !operands[op::Norm::bias]) {
                inputs[*norm_slot] = operands[op::Norm::weight];
                steps.norm = *norm;
                take();
            }
        }
        inputs[slot] = heads;
        return steps;
    };
    const Prepare prepare = {take_steps(attention[op::Attention::queries], Prepare::queries, Prepare::query_norm),
                             take_steps(keys[op::CacheWrite::x], Prepare::keys, Prepare::key_norm),
                             take_steps(values[op::CacheWrite::x], Prepare::values, std::nullopt), guided};
    // Without steps the queries have a producer already; the two writes then stay as they are.
    if (inputs[Prepare::queries].id == attention[op::Attention::queries].id) return;
    inputs[Prepare::key_cache] = keys[op::CacheWrite::cache];
    inputs[Prepare::value_cache] = values[op::CacheWrite::cache];
    inputs[Prepare::slots] = keys[op::CacheWrite::slots];
    std::ranges::sort(parts, std::greater());
    nodes.replace(parts, {prepare, inputs, {attention.begin(), attention.begin() + 3}});
}

// The other operand of the two-operand `expression` that is the only use of `value`; else absent.
Value partner_in(const Rewriter& nodes, const Value& value, const Expression& expression) {
    const int next = nodes.only_consumer(value);
    const auto* elementwise = nodes.get<op::Elementwise>(next);
    if (!elementwise || elementwise->expression != expression || nodes[next].outputs[0].type != value.type) return {};
    return nodes[next].inputs[nodes[next].inputs[0].id == value.id ? 1 : 0];
}

void fuse_norm_residual(Rewriter& nodes, int index) {
    const Expression a = Expression::operand(0), b = Expression::operand(1);
    Node fused = {op::ResidualNorm{*nodes.get<op::Norm>(index)}, nodes[index].inputs, nodes[index].outputs};
    fused.inputs.resize(op::ResidualNorm::input_count);
    for (const auto& [slot, expression] :
         {std::pair(op::ResidualNorm::residual, a + b), {op::ResidualNorm::scale, a * b}}) {
        fused.inputs[slot] = partner_in(nodes, fused.outputs[0], expression);
        if (!fused.inputs[slot]) return;
        const int next = nodes.only_consumer(fused.outputs[0]);
        fused.outputs = nodes[next].outputs;
        if (!nodes.replace({next, index}, fused)) return;
        index = next;
    }
}

// Takes the expression into the one that uses its result, unless that would compute anything twice.
void fuse_expressions(Rewriter& nodes, int index) {
    constexpr size_t max_operands = 6;  // some GPU APIs bind only eight buffers
    const Node& inner = nodes[index];
    const int next = nodes.only_consumer(inner.outputs[0]);
    const auto* outer = nodes.get<op::Elementwise>(next);
    if (!outer || nodes[next].outputs[0].type != inner.outputs[0].type) return;

    std::vector<Value> inputs;
    const auto operand_for = [&](const Value& value) {
        const auto slot = std::ranges::find(inputs, value.id, &Value::id) - inputs.begin();
        if (slot == std::ssize(inputs)) inputs.push_back(value);
        return Expression::operand(static_cast<int>(slot));
    };
    std::vector<Expression> inner_operands, outer_operands;
    std::ranges::transform(inner.inputs, std::back_inserter(inner_operands), operand_for);
    for (const Value& input : nodes[next].inputs) {
        if (input.id != inner.outputs[0].id) {
            outer_operands.push_back(operand_for(input));
            continue;
        }
        const Expression::Term use = {Expression::Function::operand, static_cast<int>(outer_operands.size())};
        if (std::ranges::count(outer->expression.terms(), use) > 1) return;
        outer_operands.push_back(inner.as<op::Elementwise>()->expression.substitute(inner_operands));
    }
    if (inputs.size() <= max_operands)
        nodes.replace({next, index},
                      {op::Elementwise{outer->expression.substitute(outer_operands)}, inputs, nodes[next].outputs});
}

// Each pattern sees every node of its kind before the next pattern starts.
template <class Kind>
void apply_patterns(Rewriter& nodes, std::initializer_list<void (*)(Rewriter&, int)> patterns) {
    for (const auto pattern : patterns)
        for (int index = 0; index < nodes.size(); index++)
            if (nodes.get<Kind>(index)) pattern(nodes, index);
}

}  // namespace

void fuse(Graph& graph, const Claims& claims) {
    SKIFF_ASSERT(std::ranges::none_of(graph.nodes(), is_fused));
    // Unused nodes go first, or they would be fused in, or count as second uses.
    graph.set_nodes(Rewriter(graph, claims).sorted());
    Rewriter nodes(graph, claims);
    // Before the router's product can be taken for a sibling of the shared experts'.
    apply_patterns<Route>(nodes, {fuse_router});
    apply_patterns<op::Activation>(nodes, {fuse_expert_activation});
    apply_patterns<op::WeightedSum>(nodes, {fuse_sum_residual, fuse_expert_sum});
    apply_patterns<MatMul>(nodes, {fuse_bias, fuse_siblings, fuse_activation, fuse_residual, fuse_norm});
    apply_patterns<op::Norm>(nodes, {fuse_mixture_norm});
    apply_patterns<op::Attention>(nodes, {fuse_attention_inputs, fuse_output_rotation});
    apply_patterns<op::Norm>(nodes, {fuse_norm_residual});
    apply_patterns<op::Elementwise>(nodes, {fuse_expressions});
    graph.set_nodes(nodes.sorted());
}

}  // namespace skiff
