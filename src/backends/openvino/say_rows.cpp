// The ops that work on each row by itself.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "backends/openvino/translator.h"
#include "base/numeric.h"

namespace skiff::openvino {
namespace {

Port call(Ir& ir, Expression::Function function, const std::vector<Port>& x) {
    using enum Expression::Function;
    const auto as_number = [&](std::string_view test) { return ir.convert(ir.op(test, x), Element::f32); };
    const auto second_if = [&](std::string_view test) {
        return ir.op("Select", {ir.op("LogicalOr", {ir.op(test, x), ir.op("NotEqual", {x[0], x[0]})}), x[1], x[0]});
    };
    switch (function) {
        case exp: return ir.op("Exp", x);
        case log: return ir.op("Log", x);
        case sqrt: return ir.op("Sqrt", x);
        case tanh: return ir.op("Tanh", x);
        case sigmoid: return ir.op("Sigmoid", x);
        case softplus: return ir.op("SoftPlus", x);
        case abs: return ir.op("Abs", x);
        case sign: return ir.op("Sign", x);
        case sin: return ir.op("Sin", x);
        case cos: return ir.op("Cos", x);
        case floor: return ir.op("Floor", x);
        case add: return ir.op("Add", x);
        case subtract: return ir.op("Subtract", x);
        case multiply: return ir.op("Multiply", x);
        case divide: return ir.op("Divide", x);
        case min: return second_if("Greater");
        case max: return second_if("Less");
        case less: return as_number("Less");
        case less_equal: return as_number("LessEqual");
        case equal: return as_number("Equal");
        case where: return ir.op("Select", {ir.op("NotEqual", {x[0], ir.number(0)}), x[1], x[2]});
        case detach:
        case operand:
        case constant: break;
    }
    return x[0];
}

}  // namespace

std::vector<Port> Translator::say(const op::Copy& copy) {
    Sizes places = {copy.offset};
    for (const op::Copy::Axis& axis : copy.axes) {
        Sizes longer;
        for (const int64_t place : places)
            for (int64_t i = 0; i < axis.size; i++) longer.push_back(place + i * axis.stride);
        places = std::move(longer);
    }
    const Port rows = input(op::Copy::x, {any_size, type(op::Copy::x).inner_elements()});
    const bool is_one_run =
        std::ranges::adjacent_find(places, [](auto a, auto b) { return b != a + 1; }) == places.end();
    const Port taken =
        is_one_run ? ir_.slice(rows, 1, places.front(), places.back() + 1) : ir_.gather(rows, ir_.integers(places), 1);
    return {ir_.reshape(taken, sizes_of(step_->node.outputs[0].type))};
}

std::vector<Port> Translator::say(const op::Concat& concat) {
    std::vector<Port> parts(step_->inputs.size());
    for (int slot = 0; slot < std::ssize(parts); slot++) parts[slot] = input(slot);
    return {ir_.concat(parts, concat.axis)};
}

std::vector<Port> Translator::say(const op::Elementwise& elementwise) {
    std::vector<Port> stack;
    for (const Expression::Term& term : elementwise.expression.terms()) {
        const std::vector<Port> arguments(stack.end() - term.arguments(), stack.end());
        stack.resize(stack.size() - arguments.size());
        if (term.function == Expression::Function::operand)
            stack.push_back(input(term.operand));
        else
            stack.push_back(arguments.empty() ? ir_.number(term.constant) : call(ir_, term.function, arguments));
    }
    return stack;
}

std::vector<Port> Translator::say(const op::Sum& /*sum*/) {
    return {ir_.reduce("ReduceSum", input(op::Sum::x), -1, true)};
}

// Every element is multiplied by a cosine, and adds its partner times a sine. Those that do not turn have an angle of
// 0.
std::vector<Port> Translator::say(const op::Rope& rope) {
    const int64_t width = type(op::Rope::x).width(), pairs = type(op::Rope::frequencies).size(0);
    Sizes partners(width), pair_of(width, pairs);
    std::iota(partners.begin(), partners.end(), 0);
    std::vector<float> own(width, 1), other(width, 0);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int64_t u = rope.offset + (rope.split_halves ? pair : 2 * pair), v = u + (rope.split_halves ? pairs : 1);
        std::swap(partners[u], partners[v]);
        pair_of[u] = pair_of[v] = pair;
        own[u] = own[v] = other[v] = rope.magnitude;
        other[u] = -rope.magnitude;
    }
    const Port of_pairs =
        ir_.times_transposed(ir_.convert(input(op::Rope::positions), Element::f32), input(op::Rope::frequencies));
    const Port angles =
        ir_.reshape(ir_.gather(ir_.pad_end(of_pairs, 1, 0), ir_.integers(pair_of), 1), {any_size, 1, width});
    const auto term = [&](Port x, std::string_view function, const std::vector<float>& factors) {
        const Port weights = ir_.literal(Element::f32, {width}, factors.data());
        return ir_.op("Multiply", {x, ir_.op("Multiply", {ir_.op(function, {angles}), weights})});
    };
    const Port x = input(op::Rope::x);
    return {ir_.op("Add", {term(x, "Cos", own), term(ir_.gather(x, ir_.integers(partners), 2), "Sin", other)})};
}

std::vector<Port> Translator::say(const op::Hadamard& hadamard) {
    const int64_t block = hadamard.block, width = type(op::Hadamard::x).width(), padded = round_up(width, block);
    std::vector<float> signs(block * block, 1 / std::sqrt(static_cast<float>(block)));
    for (size_t i = 0; i < signs.size(); i++)
        if (std::popcount(i / block & i % block) % 2) signs[i] = -signs[i];
    const Port rows = ir_.pad_end(input(op::Hadamard::x, {any_size, width}), padded - width, 0);
    const Port turned = ir_.times_transposed(ir_.reshape(rows, {any_size, block}),
                                             ir_.literal(Element::f32, {block, block}, signs.data()));
    return {ir_.reshape(ir_.slice(ir_.reshape(turned, {any_size, padded}), 1, 0, hadamard.width),
                        sizes_of(step_->node.outputs[0].type))};
}

std::vector<Port> Translator::say(const op::Shortlist& /*shortlist*/) {
    constexpr int64_t kept = op::Shortlist::kept;
    const int64_t width = type(op::Shortlist::logits).width(), segments = op::Shortlist::segments(width),
                  length = std::max(kept, ceil_div(width, segments));
    const Port logits = input(op::Shortlist::logits);
    const Port shown = ir_.op("Select", {ir_.op("IsFinite", {logits}), logits, ir_.number(INFINITY)});
    const Port table =
        ir_.reshape(ir_.pad_end(shown, length * segments - width, -INFINITY), {any_size, length, segments});
    const Port best = ir_.top(table, kept, 1);
    Sizes firsts(segments);
    std::iota(firsts.begin(), firsts.end(), 0);
    const Port places = ir_.op("Add", {ir_.op("Multiply", {best.next(), ir_.integer(segments)}), ir_.integers(firsts)});
    const Port tokens = ir_.op("Select", {ir_.op("Less", {places, ir_.integer(width)}), places, ir_.integer(-1)});
    const auto listed = [&](Port x) {
        return ir_.reshape(ir_.transpose(x, {0, 2, 1}), {any_size, segments * kept, 1});
    };
    return {ir_.concat({listed(best), listed(ir_.convert(tokens, Element::f32))}, 2)};
}

}  // namespace skiff::openvino
