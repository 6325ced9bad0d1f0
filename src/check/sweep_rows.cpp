// Cases for the ops that work on f32 rows.
#include <algorithm>
#include <cmath>

#include "check/sweep_builder.h"
#include "graph/rope_table.h"

namespace skiff::checks {
namespace {

using enum SweepSize;

struct Range {
    float low = -2;
    float high = 2;
};

// Launches with every count of tokens, and fresh values in all step inputs.
void add_launches(Problem& problem, Random& random, Range range = {}) {
    for (const int32_t tokens : counts_up_to(problem.bounds.tokens)) {
        problem.add_launch({tokens});
        for (size_t i = 0; i < problem.sources.size(); i++) {
            const Value& input = problem.graph.inputs()[i].value;
            if (problem.sources[i].kind == Source::step && input.type.format == Format::f32)
                problem.feed(input, random.uniform(tokens * input.type.inner_elements(), range.low, range.high));
        }
    }
}

Value operand(Problem& problem, Random& random, const Shape& shape) {
    if (shape[0].is_symbol()) return problem.step_input(Format::f32, shape);
    return problem.constant(shape, random.uniform(TensorType{Format::f32, shape}.elements({}), 0.5f, 1.5f));
}

// One op, with an output of its own.
void add_op(SweepBuilder& sweep, SweepSize size, const std::string& name, int64_t tokens, const Op& op,
            const std::vector<Shape>& shapes, Range range = {}) {
    sweep.add(size, fmt::format("{}/{}/t{}", op_name(op), name, tokens), [=](Random& random) {
        Problem problem = token_problem(tokens, f32_tolerance);
        std::vector<Value> inputs(shapes.size());
        for (size_t i = 0; i < shapes.size(); i++)
            if (!shapes[i].empty()) inputs[i] = operand(problem, random, shapes[i]);
        problem.graph.add_output(problem.graph.apply(op, inputs));
        add_launches(problem, random, range);
        return problem;
    });
}

constexpr Symbol tokens = Symbol::tokens;

void add_elementwise(SweepBuilder& sweep) {
    const Expression a = Expression::operand(0), b = Expression::operand(1), c = Expression::operand(2);
    const op::Elementwise sum = {a + b}, every_function = {(a - b) * exp(c) / sqrt(a * a + 1.5f) + 0.25f};
    add_op(sweep, small, "add", 5, sum, {{tokens, 37}, {tokens, 37}});
    add_op(sweep, small, "row", 3, sum, {{tokens, 100}, {100}});
    add_op(sweep, small, "column", 6, op::Elementwise{a / (b * b + 1)}, {{tokens, 33}, {tokens, 1}});
    add_op(sweep, small, "every_function", 3, every_function, {{tokens, 3, 20}, {3, 1}, {tokens, 1, 20}});
    const std::pair<const char*, Expression> functions[] = {{"log", log(abs(a) + 0.5f)},
                                                            {"tanh", tanh(a)},
                                                            {"sigmoid", sigmoid(a)},
                                                            {"softplus", softplus(a)},
                                                            {"softplus_tail", softplus(0 - abs(a) - 12)},
                                                            {"sign", sign(max(a, 0)) + sign(a)},
                                                            {"clamp", min(max(a, -1.5f), 2)}};
    for (const auto& [name, expression] : functions) {
        add_op(sweep, small, name, 2, op::Elementwise{expression}, {{tokens, 45}}, {-4, 4});
        add_op(sweep, quick, fmt::format("{}/far", name), 2, op::Elementwise{expression}, {{tokens, 600}}, {-200, 200});
    }
    add_op(sweep, small, "one_axis", 70, op::Elementwise{a * b}, {{tokens}, {1}});
    add_op(sweep, small, "constants", 1, op::Elementwise{a * b}, {{7, 1}, {1, 19}});
    add_op(sweep, quick, "add", 257, sum, {{tokens, 576}, {tokens, 576}});
    add_op(sweep, quick, "four_axes", 9, every_function, {{tokens, 2, 5, 17}, {2, 1, 17}, {tokens, 1, 5, 1}});
    add_op(sweep, full, "wide", 4, op::Elementwise{a * 0.125f}, {{tokens, 151936}});

    add_op(sweep, small, "1", 3, op::Sum{}, {{tokens, 1}});
    add_op(sweep, small, "3x100", 5, op::Sum{}, {{tokens, 3, 100}}, {-1, 3});
    add_op(sweep, quick, "4099", 33, op::Sum{}, {{tokens, 4099}}, {-1, 3});
}

void add_copies(SweepBuilder& sweep) {
    add_op(sweep, small, "slice", 5, op::Copy{{{3, 20}, {7, 1}}, 11}, {{tokens, 3, 20}});
    add_op(sweep, small, "transpose", 3, op::Copy{{{5, 1}, {2, 15}, {3, 5}}}, {{tokens, 2, 3, 5}});
    add_op(sweep, small, "repeat", 3, op::Copy{{{4, 0}, {9, 1}, {2, 0}}}, {{tokens, 9}});
    add_op(sweep, small, "constant", 1, op::Copy{{{4, 2}}, 1}, {{3, 8}});
    add_op(sweep, quick, "slice", 130, op::Copy{{{16, 192}, {64, 1}}, 128}, {{tokens, 16, 192}});
    add_op(sweep, small, "last", 5, op::Concat{2}, {{tokens, 3, 20}, {tokens, 3, 1}, {tokens, 3, 7}});
    add_op(sweep, small, "middle", 3, op::Concat{1}, {{tokens, 2, 9}, {tokens, 3, 9}});
    add_op(sweep, quick, "last", 70, op::Concat{2}, {{tokens, 16, 512}, {tokens, 16, 64}});
}

// Logits take so many values, which decides how often they tie. The result must be exact.
void add_shortlist(SweepBuilder& sweep, SweepSize size, int64_t count, int64_t width, int levels) {
    sweep.add(size, fmt::format("shortlist/{}/levels{}/t{}", width, levels, count), [=](Random& random) {
        Problem problem = token_problem(count, 0);
        const Value logits = problem.step_input(Format::f32, {tokens, width});
        problem.graph.add_output(problem.graph.apply(op::Shortlist{}, {logits}));
        for (const int32_t rows : counts_up_to(count)) {
            std::vector<float> values(rows * width);
            for (float& value : values) value = static_cast<float>(random.below(levels) - levels) / 8 + 1;
            if (rows > 1)
                for (const float value : {NAN, INFINITY, -INFINITY}) values[random.below(rows * width)] = value;
            problem.add_launch({rows});
            problem.feed(logits, std::move(values));
        }
        return problem;
    });
}

void add_shortlists(SweepBuilder& sweep) {
    add_shortlist(sweep, small, 3, 3, 100);
    add_shortlist(sweep, small, 3, 301, 6);
    add_shortlist(sweep, small, 2, 9001, 40);
    add_shortlist(sweep, quick, 1, 151936, 1 << 20);
    add_shortlist(sweep, full, 9, 50257, 300);
}

void add_norms(SweepBuilder& sweep) {
    for (const bool centered : {false, true}) {
        const op::Norm norm = {1e-5f, centered};
        const std::string kind = centered ? "layer/" : "rms/";
        add_op(sweep, small, kind + "bare/100", 3, norm, {{tokens, 100}});
        add_op(sweep, small, kind + "heads/3x40", 5, norm, {{tokens, 3, 40}, {40}});
        add_op(sweep, small, kind + "bias/96", 1, norm, {{tokens, 96}, {96}, {96}}, {-1, 3});
        add_op(sweep, quick, kind + "bias_alone/33", 4, norm, {{tokens, 33}, {}, {33}});
        add_op(sweep, quick, kind + "896", 65, norm, {{tokens, 896}, {896}});
        add_op(sweep, quick, kind + "below_epsilon", 2, norm, {{tokens, 576}, {576}}, {-1e-3f, 1e-3f});
        add_op(sweep, quick, kind + "huge", 2, norm, {{tokens, 576}, {576}}, {-1e6f, 1e6f});
        add_op(sweep, full, kind + "14336", 129, norm, {{tokens, 14336}, {14336}, {14336}});
    }
    // A variance taken as mean(x^2) - mean(x)^2 loses too many digits here.
    add_op(sweep, quick, "layer/far_from_zero", 8, op::Norm{1e-5f, true}, {{tokens, 256}}, {14, 18});
}

// Chains that a device may fuse: a branch's norm with the residual and a scale, and expressions after them.
void add_chain(SweepBuilder& sweep, SweepSize size, int64_t count, int64_t width, const Shape& scale) {
    sweep.add(size, fmt::format("residual_norm/{}/scale{}/t{}", width, scale[0].size, count), [=](Random& random) {
        Problem problem = token_problem(count, f32_tolerance);
        Graph& graph = problem.graph;
        const Expression a = Expression::operand(0), b = Expression::operand(1);
        const Value x = operand(problem, random, {tokens, width}), residual = operand(problem, random, {tokens, width});
        const Value sum = graph.add(residual, graph.apply(op::Norm{1e-6f}, {x, operand(problem, random, {width})}));
        const Value scaled = graph.map(a * b, {operand(problem, random, scale), sum});
        graph.add_output(graph.map(b - a * 3, {graph.map(tanh(a / 2) - b, {scaled, x}), residual}));
        add_launches(problem, random);
        return problem;
    });
}

void add_activations(SweepBuilder& sweep) {
    constexpr const char* names[] = {"silu/",       "gelu/",         "relu/",      "gelu_erf/",
                                     "gelu_quick/", "swiglu_clamp/", "swiglu_oai/"};
    for (size_t kind = 0; kind < std::size(names); kind++) {
        const op::Activation activation = {static_cast<op::Activation::Kind>(kind), 2.5f, 1.5f};
        const std::string name = names[kind];
        if (!activation.is_clamped()) add_op(sweep, small, name + "plain", 3, activation, {{tokens, 100}}, {-6, 6});
        add_op(sweep, small, name + "gated", 5, activation, {{tokens, 37}, {tokens, 37}}, {-6, 6});
        add_op(sweep, small, name + "saturated", 2, activation, {{tokens, 64}, {tokens, 64}}, {-1e4f, 1e4f});
        add_op(sweep, kind == 0 ? quick : full, name + "gated", 129, activation, {{tokens, 1536}, {tokens, 1536}},
               {-12, 12});
    }
}

void add_hadamards(SweepBuilder& sweep) {
    const auto add = [&](SweepSize size, int64_t count, int64_t block, int64_t from, int64_t to) {
        add_op(sweep, size, fmt::format("block{}/{}to{}", block, from, to), count, op::Hadamard{block, to},
               {{tokens, 3, from}});
    };
    for (const int64_t block : {32, 64, 128, 256, 512}) add(block <= 128 ? small : quick, 2, block, block, block);
    add(small, 3, 32, 80, 96);
    add(small, 3, 32, 96, 80);
    add(quick, 5, 128, 100, 128);
    add(quick, 5, 128, 128, 100);
    add(quick, 33, 64, 576, 576);
    add(full, 257, 128, 128, 128);
}

void add_rope(SweepBuilder& sweep, SweepSize size, const std::string& name, int64_t count, int64_t heads,
              int64_t head_size, int64_t last_position, const RopeSettings& settings) {
    sweep.add(size, fmt::format("rope/{}/d{}/t{}", name, head_size, count), [=](Random& random) {
        Problem problem = token_problem(count, f32_tolerance);
        const RopeTable table = *make_rope_table(settings);
        const Value x = problem.step_input(Format::f32, {tokens, heads, head_size});
        const Value positions = problem.step_input(Format::i32, {tokens, table.type.width()});
        const Value frequencies = problem.constant(table.type.shape, table.frequencies);
        problem.graph.add_output(problem.graph.apply(table.rope, {x, positions, frequencies}));
        add_launches(problem, random);
        for (Launch& launch : problem.launches)
            launch.feeds[positions.id] =
                SharedBytes::adopt(random.indices(launch.counts[0] * table.type.width(), last_position + 1));
        return problem;
    });
}

void add_ropes(SweepBuilder& sweep) {
    using enum RopeSettings::Mode;
    add_rope(sweep, small, "adjacent", 3, 2, 64, 100, {.dims = 64});
    add_rope(sweep, small, "halves", 1, 3, 128, 4096, {.mode = halves, .dims = 128, .base = 1e6f});
    add_rope(sweep, small, "adjacent_part", 5, 2, 80, 500, {.dims = 20, .offset = 7, .magnitude = 1.2f});
    add_rope(sweep, small, "halves_part", 5, 2, 96, 500, {.mode = halves, .dims = 34, .offset = 32, .inverse = true});
    add_rope(sweep, small, "sections", 3, 2, 64, 900, {.mode = sections, .dims = 48, .sections = {4, 6, 6, 8}});
    add_rope(sweep, small, "far", 4, 1, 64, 1'000'000, {.mode = halves, .dims = 64, .base = 5e5f});
    add_rope(sweep, quick, "yarn", 33, 5, 128, 131072, {.dims = 128, .scale = 0.25f, .yarn = {1, 32768}});
    add_rope(sweep, quick, "vision", 17, 4, 80, 64, {.mode = vision, .dims = 40, .sections = {20, 20}});
    add_rope(sweep, quick, "tail", 9, 16, 576, 9000, {.dims = 64, .offset = 512});
    add_rope(sweep, full, "halves", 512, 32, 128, 20000, {.mode = halves, .dims = 128});
}

// Finding an element's place takes a division for each axis, which compilers rearrange.
Problem odd_axes(Random& random) {
    Problem problem = {.tolerance = f32_tolerance};
    Graph& graph = problem.graph;
    op::Copy overlapping;
    int64_t reach = 1;
    for (int axis = 3 + random.below(3); axis > 0; axis--) {
        overlapping.axes.push_back({2 + random.below(6), random.below(2) == 0 ? random.below(3) : random.below(100)});
        reach += (overlapping.axes.back().size - 1) * overlapping.axes.back().stride;
    }
    const Value copied = graph.apply(overlapping, {problem.constant({2, reach}, random.bell(2 * reach))});
    const int axis = 1 + random.below(copied.type.rank() - 1);
    const Value slice = graph.slice(copied, axis, 1, 1);
    graph.add_output(graph.concat({graph.add(copied, slice), slice}, axis));
    problem.add_launch({});
    return problem;
}

// Values that pass through the workspace and through views, with two symbols in one plan.
Problem selected_rows(Random& random) {
    Problem problem = token_problem(9, f32_tolerance);
    problem.bounds.outputs = 4;
    Graph& graph = problem.graph;
    const Value x = problem.step_input(Format::f32, {tokens, 96});
    const Value rows = problem.step_input(Format::i32, {Symbol::outputs});
    const Value heads = graph.apply(op::Norm{1e-6f}, {graph.view(x, {tokens, 3, 32}), operand(problem, random, {32})});
    const Value hidden = graph.add(x, graph.view(heads, {tokens, 96}));
    graph.add_output(graph.view(graph.apply(op::Activation{op::Activation::silu}, {hidden, x}), {tokens, 2, 48}));
    graph.add_output(graph.apply(op::Norm{1e-6f, true}, {graph.gather(hidden, rows)}));
    for (const auto& [count, outputs] : {std::pair(7, 2), {9, 0}, {0, 0}, {5, 4}}) {
        problem.add_launch({count, 1, outputs});
        problem.feed(x, random.bell(count * 96));
        problem.feed(rows, random.indices(outputs, count));
    }
    return problem;
}

}  // namespace

void add_row_op_cases(SweepBuilder& sweep) {
    add_elementwise(sweep);
    add_copies(sweep);
    add_shortlists(sweep);
    add_norms(sweep);
    add_chain(sweep, small, 3, 70, {1});
    add_chain(sweep, small, 2, 33, {33});
    add_chain(sweep, quick, 40, 2560, {1});
    add_activations(sweep);
    add_hadamards(sweep);
    add_ropes(sweep);
    sweep.add(small, "view/selected_rows", selected_rows);
    for (int draw = 0; draw < 40; draw++)
        sweep.add(draw < 2 ? small : SweepSize::quick, fmt::format("view/odd_axes/{}", draw), odd_axes);
}

}  // namespace skiff::checks
