// The ops that read weights: tables, products and experts.
#include <cmath>
#include <numeric>

#include "backends/openvino/translator.h"

namespace skiff::openvino {
namespace {

Port numbers_below(Ir& ir, int64_t end, const Sizes& sizes) {
    Sizes numbers(end);
    std::iota(numbers.begin(), numbers.end(), 0);
    return ir.integers(numbers, sizes);
}

Port scores_of(Ir& ir, Port logits, op::Route::Scoring scoring) {
    switch (scoring) {
        case op::Route::softmax: return ir.softmax(logits);
        case op::Route::sigmoid: return ir.op("Sigmoid", {logits});
        case op::Route::sqrt_softplus: return ir.op("Sqrt", {ir.op("SoftPlus", {logits})});
        case op::Route::late_softmax: break;
    }
    return logits;
}

}  // namespace

std::vector<Port> Translator::say(const op::Gather& /*gather*/) {
    return {ir_.gather(matrix(op::Gather::table, 0), input(op::Gather::indices), 0)};
}

std::vector<Port> Translator::say(const op::MatMul& /*product*/) {
    return {ir_.times_transposed(input(op::MatMul::x), matrix(op::MatMul::weight, 0))};
}

std::vector<Port> Translator::say(const op::HeadMatMul& /*product*/) {
    const TensorType& weight = type(op::HeadMatMul::weight);
    const Port x = input(op::HeadMatMul::x);
    std::vector<Port> heads(weight.size(0));
    for (int64_t head = 0; head < weight.size(0); head++)
        heads[head] = ir_.times_transposed(ir_.gather(x, ir_.integer(head), 1), matrix(op::HeadMatMul::weight, head));
    return {ir_.reshape(ir_.concat(heads, 1), {any_size, weight.size(0), weight.size(1)})};
}

Port Translator::best_groups_only(Port keys, const op::Route& route) {
    const int64_t experts = type(op::Route::x).width(), in_group = experts / route.groups;
    const Port grouped = ir_.reshape(keys, {any_size, route.groups, in_group});
    const Port sums = ir_.reduce("ReduceSum", ir_.top(grouped, std::min<int64_t>(2, in_group), 2), 2, false);
    const Port best = ir_.reshape(ir_.top(sums, route.groups_used, 1).next(), {any_size, 1, route.groups_used});
    const Port matches = ir_.op("Equal", {best, numbers_below(ir_, route.groups, {route.groups, 1})});
    const Port goes_on = ir_.reduce("ReduceLogicalOr", matches, 2, true);
    return ir_.reshape(ir_.op("Select", {goes_on, grouped, ir_.number(-INFINITY)}), {any_size, experts});
}

std::vector<Port> Translator::say(const op::Route& route) {
    using Route = op::Route;
    const Port logits = input(Route::x), scores = scores_of(ir_, logits, route.scoring);
    Port ids;
    if (has(Route::table)) {
        ids = ir_.op("Clamp", {ir_.gather(input(Route::table), input(Route::tokens), 0)},
                     fmt::format("min='0' max='{}'", type(Route::x).width() - 1));
    } else {
        Port keys = route.groups > 1 ? scores : logits;
        if (has(Route::bias)) keys = ir_.op("Add", {scores, input(Route::bias)});
        keys = ir_.op("Select", {ir_.op("IsNaN", {keys}), ir_.number(-INFINITY), keys});
        ids = ir_.top(route.groups > 1 ? best_groups_only(keys, route) : keys, route.used, 1).next();
    }
    Port weights = ir_.gather(scores, ids, 1, 1);
    if (route.scoring == Route::late_softmax) weights = ir_.softmax(weights);
    if (route.normalize) {
        const Port sum = ir_.reduce("ReduceSum", weights, 1, true);
        weights = ir_.op("Divide", {weights, ir_.op("Maximum", {sum, ir_.number(Route::min_sum)})});
    }
    weights = ir_.op("Multiply", {weights, ir_.number(route.scale)});
    if (has(Route::factors)) weights = ir_.op("Multiply", {weights, ir_.gather(input(Route::factors), ids, 0)});
    return {ids, weights};
}

// The choices are sorted by expert and cut into a run for each. An expert with an empty run is skipped, and not read.
std::vector<Port> Translator::say(const op::ExpertMatMul& /*product*/) {
    using Product = op::ExpertMatMul;
    const TensorType& weight = type(Product::weight);
    const int64_t experts = weight.size(0), used = type(Product::ids).width();
    const Port chosen =
        ir_.op("Equal", {numbers_below(ir_, experts, {experts, 1}), input(Product::ids, {1, any_size})});
    const Port order = ir_.gather(ir_.op("NonZero", {chosen}, "output_type='i32'"), ir_.integer(1), 0);
    const Port lengths = ir_.reduce("ReduceSum", ir_.convert(chosen, Element::i32), 1, false);
    const Port sources =
        type(Product::x).rank() == 3 ? order : ir_.op("Divide", {order, ir_.integer(used)}, "m_pythondiv='true'");
    const Port sorted = ir_.gather(input(Product::x, {any_size, weight.width()}), sources, 0);
    Port run = ir_.op("VariadicSplit", {sorted, ir_.integer(0), lengths}, {}, static_cast<int>(experts));
    std::vector<Port> products(experts);
    for (int64_t expert = 0; expert < experts; expert++, run = run.next())
        products[expert] = ir_.times_transposed(run, matrix(Product::weight, expert));
    const Port joined = ir_.concat(products, 0);
    const Port result =
        ir_.reshape(ir_.op("ScatterUpdate", {joined, order, joined, ir_.integer(0)}), {any_size, used, weight.size(1)});
    return {has(Product::bias) ? ir_.op("Add", {result, ir_.gather(input(Product::bias), input(Product::ids), 0)})
                               : result};
}

}  // namespace skiff::openvino
