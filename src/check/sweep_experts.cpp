// Cases for routing, expert products and the patterns that fuse with them.
#include <algorithm>
#include <cmath>

#include "base/numeric.h"
#include "check/expert_formulas.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

using enum SweepSize;
using enum Format;
using op::Route;

constexpr op::Norm rms = {1e-5f};
constexpr op::Activation silu = {op::Activation::silu}, oai = {op::Activation::swiglu_oai, 1.5f, 1.702f};

enum class Logits { distinct, tied, saturated, not_finite };

struct Routing {
    int64_t tokens;
    int64_t experts;
    Route route;
    bool bias = false;
    bool factors = false;
    bool table = false;
    Logits logits = Logits::distinct;
};

// Whether the ids would stay the same if rounding moved each logit a little. Otherwise no result is the right one.
bool is_clear_choice(const Route& route, std::vector<double> logits, std::span<const double> bias, Random& random) {
    std::vector<double> first(route.used), ids(route.used), weights(route.used);
    route_token(route, {logits, bias}, first.data(), weights.data());
    std::vector<double> shifts(logits.size());
    for (int trial = 0; trial < 8; trial++) {
        for (double& shift : shifts) shift = trial % 2 ? -shift : random.uniform(-1e-3f, 1e-3f);
        std::vector<double> moved = logits;
        for (size_t i = 0; i < moved.size(); i++) moved[i] += shifts[i];
        route_token(route, {moved, bias}, ids.data(), weights.data());
        if (ids != first) return false;
    }
    return true;
}

// Rows of `width` values, drawn until the logits that each leads to make a clear choice.
std::vector<float> clear_rows(const Route& route, int64_t count, int64_t width, std::span<const float> bias,
                              const std::function<std::vector<double>(const std::vector<float>&)>& logits_of,
                              Random& random) {
    const std::vector<double> wide_bias(bias.begin(), bias.end());
    std::vector<float> rows;
    while (std::ssize(rows) < count * width) {
        const std::vector<float> row = random.uniform(width, -1.7f, 1.7f);
        if (is_clear_choice(route, logits_of(row), wide_bias, random)) rows.insert(rows.end(), row.begin(), row.end());
    }
    return rows;
}

std::vector<float> make_logits(const Routing& routing, int64_t tokens, std::span<const float> bias, Random& random) {
    const auto as_logits = [](const std::vector<float>& row) { return std::vector<double>(row.begin(), row.end()); };
    if (routing.logits == Logits::distinct)
        return clear_rows(routing.route, tokens, routing.experts, bias, as_logits, random);
    std::vector<float> logits(tokens * routing.experts);
    for (int64_t at = 0; at < std::ssize(logits); at++) {
        constexpr float odd[] = {NAN, -INFINITY, NAN, 1, INFINITY};
        if (routing.logits == Logits::tied) logits[at] = static_cast<float>(random.below(at < routing.experts ? 1 : 2));
        if (routing.logits == Logits::saturated) logits[at] = random.uniform(-300, 300);
        if (routing.logits == Logits::not_finite) logits[at] = odd[random.below(at / routing.experts % 5 + 1)];
    }
    return logits;
}

Problem routing_problem(const Routing& routing, Random& random) {
    constexpr int64_t vocabulary = 19;
    const int64_t experts = routing.experts, used = routing.route.used;
    Problem problem = token_problem(routing.tokens, f32_tolerance);
    std::vector<Value> inputs(Route::input_count);
    inputs[Route::x] = problem.step_input(f32, {Symbol::tokens, experts});
    const float spread = routing.route.scoring == Route::softmax ? 1.0f / experts : 0.2f;
    const std::vector<float> bias = random.uniform(routing.bias ? experts : 0, -2 * spread, spread);
    if (routing.bias) inputs[Route::bias] = problem.constant({experts}, bias);
    if (routing.factors) inputs[Route::factors] = problem.constant({experts}, random.uniform(experts, 0.5f, 2));
    if (routing.table) {
        std::vector<int32_t> table = random.indices(vocabulary * used, experts);
        for (size_t i = 0; i < table.size(); i += 3) table[i] = i % 2 ? INT32_MAX : -1;
        inputs[Route::table] = problem.constant(i32, {vocabulary, used}, SharedBytes::adopt(std::move(table)));
        inputs[Route::tokens] = problem.step_input(i32, {Symbol::tokens});
    }
    for (const Value& output : problem.graph.apply_all(routing.route, inputs))
        if (output.type.format == i32 || routing.logits != Logits::not_finite) problem.graph.add_output(output);
    for (const int32_t count : counts_up_to(routing.tokens)) {
        problem.add_launch({count});
        problem.feed(inputs[Route::x], make_logits(routing, count, bias, random));
        if (routing.table) problem.feed(inputs[Route::tokens], random.indices(count, vocabulary));
    }
    return problem;
}

void add_routings(SweepBuilder& sweep) {
    const auto add = [&](SweepSize size, std::string_view kind, const Routing& routing) {
        sweep.add(size, fmt::format("route/{}/{}of{}/t{}", kind, routing.route.used, routing.experts, routing.tokens),
                  [routing](Random& random) { return routing_problem(routing, random); });
    };
    add(small, "softmax", {3, 12, {.used = 3, .scale = 2.5f}});
    add(small, "grouped", {3, 12, {3, Route::sigmoid, 3, 2, true, 2.5f}, true});
    add(small, "sqrt_softplus", {2, 7, {.used = 2, .scoring = Route::sqrt_softplus, .normalize = true}, true});
    add(small, "late_softmax", {2, 8, {4, Route::late_softmax}});
    add(small, "factors", {.tokens = 2, .experts = 8, .route = {.used = 8, .normalize = true}, .factors = true});
    add(small, "table", {.tokens = 5, .experts = 6, .route = {2, Route::sqrt_softplus, 1, 1, true}, .table = true});
    add(small, "softmax", {1, 1, {1}});
    for (const int64_t tokens : {1, 70}) {
        add(quick, "softmax", {tokens, 128, {.used = 8, .normalize = true}});
        add(quick, "late_softmax", {tokens, 32, {4, Route::late_softmax}});
        add(tokens == 1 ? quick : full, "grouped", {tokens, 256, {8, Route::sigmoid, 8, 4, true, 2.5f}, true});
        add(tokens == 1 ? quick : full, "grouped_softmax", {tokens, 160, {6, Route::softmax, 8, 3}});
    }
    add(quick, "softmax_bias", {5, 257, {10}, true});
    add(quick, "sigmoid", {3, max_experts, {10, Route::sigmoid}, true});
    add(quick, "pairs", {2, max_experts, {3, Route::late_softmax, max_experts / 2, 2}});
    add(full, "softmax", {600, 512, {.used = 10, .normalize = true}});
    for (const Route::Scoring scoring : {Route::softmax, Route::sigmoid, Route::sqrt_softplus, Route::late_softmax}) {
        const auto odd = [&](std::string_view kind, Logits logits, int64_t groups) {
            add(quick, fmt::format("{}/scoring{}/groups{}", kind, static_cast<int>(scoring), groups),
                {.tokens = 6,
                 .experts = 72,
                 .route = {5, scoring, groups, ceil_div(groups, 2), true},
                 .logits = logits});
        };
        odd("saturated", Logits::saturated, 1);
        for (const int64_t groups : {1, 12}) odd("ties", Logits::tied, groups);
        for (const int64_t groups : {1, 12}) odd("not_finite", Logits::not_finite, groups);
    }
}

enum class Form {
    whole_tokens,  // x[T, K]
    slots,         // x[T, U, K]
    gated,         // a gate and its partner
    activated,     // one product
    summed,        // slots, then the weighted sum
};

enum class Ids { random, skewed, repeated, highest };

struct ExpertProduct {
    Form form;
    int64_t tokens;
    Format format;
    int64_t experts, used, rows, width;
    bool extras = false;  // biases, and the norm or the residual
    Ids ids = Ids::random;
    op::Activation activation = silu;
};

std::vector<int32_t> make_ids(const ExpertProduct& product, int64_t tokens, Random& random) {
    std::vector<int32_t> ids = random.indices(tokens * product.used, product.experts);
    for (size_t at = 0; at < ids.size(); at++) {
        if (product.ids == Ids::skewed) ids[at] = random.below(ids[at] + 1) >> random.below(4);
        if (product.ids == Ids::repeated) ids[at] = at % product.used < 2 ? 1 : 2;
        if (product.ids == Ids::highest && at % product.used == 0) ids[at] = static_cast<int32_t>(product.experts - 1);
    }
    return ids;
}

Value expert_product(Problem& problem, Format format, const Shape& shape, const Value& x, const Value& ids, bool biased,
                     Random& random) {
    const int64_t rows = shape[0].size * shape[1].size, width = shape[2].size;
    const SharedBytes stored = random.stored(format, rows * width, 1 / std::sqrt(static_cast<float>(width)));
    const Value weight = problem.constant(format, shape, stored, Use::experts);
    const Value bias = biased ? problem.constant({shape[0], shape[1]}, random.bell(rows, 0.5f)) : Value{};
    return problem.graph.apply(op::ExpertMatMul{}, {x, weight, ids, bias});
}

Problem expert_product_problem(const ExpertProduct& product, Random& random) {
    Problem problem = token_problem(product.tokens, tolerance_for(product.format));
    Graph& graph = problem.graph;
    const bool summed = product.form == Form::summed, by_slot = summed || product.form == Form::slots;
    const int64_t width = product.width, used = product.used;
    const Value input =
        problem.step_input(f32, by_slot ? Shape{Symbol::tokens, used, width} : Shape{Symbol::tokens, width});
    const Value ids = problem.step_input(i32, {Symbol::tokens, used});
    const Value mix = summed ? problem.step_input(f32, {Symbol::tokens, used}) : Value{};
    const Value residual = summed && product.extras ? problem.step_input(f32, {Symbol::tokens, product.rows}) : Value{};
    const bool normed = product.extras && !by_slot;
    const Value x =
        normed ? graph.apply(rms, {input, problem.constant({width}, random.uniform(width, 0.8f, 1.2f))}) : input;
    const auto multiply = [&] {
        return expert_product(problem, product.format, {product.experts, product.rows, width}, x, ids, product.extras,
                              random);
    };
    Value result = multiply();
    if (product.form == Form::gated) result = graph.apply(product.activation, {result, multiply()});
    if (product.form == Form::activated) result = graph.apply(product.activation, {result});
    if (summed) result = graph.apply(op::WeightedSum{}, {result, mix});
    graph.add_output(residual ? graph.add(residual, result) : result);

    for (const int32_t count : counts_up_to(product.tokens)) {
        problem.add_launch({count});
        const float size = normed ? 9 : 1.7f;
        problem.feed(input, random.uniform(count * input.type.inner_elements(), -size, size));
        problem.feed(ids, make_ids(product, count, random));
        if (mix) problem.feed(mix, random.uniform(count * used, 0, 1));
        if (residual) problem.feed(residual, random.bell(count * product.rows, 0.5f));
    }
    return problem;
}

void add_expert_product(SweepBuilder& sweep, SweepSize size, std::string_view kind, const ExpertProduct& product) {
    constexpr const char* forms[] = {"tokens", "slots", "gated", "activated", "summed"};
    sweep.add(size,
              fmt::format("experts/{}/{}/{}/{}of{}x{}x{}/t{}", kind, forms[static_cast<int>(product.form)],
                          info(product.format).name, product.used, product.experts, product.rows, product.width,
                          product.tokens),
              [product](Random& random) { return expert_product_problem(product, random); });
}

void add_products(SweepBuilder& sweep) {
    using enum Form;
    add_expert_product(sweep, small, "tiny", {whole_tokens, 1, q8_0, 4, 2, 19, 32});
    add_expert_product(sweep, small, "extras", {slots, 3, f32, 3, 2, 7, 33, true});
    add_expert_product(sweep, small, "extras", {gated, 2, f16, 5, 2, 17, 40, true, Ids::random, oai});
    add_expert_product(sweep, small, "extras", {summed, 2, q4_0, 5, 3, 18, 64, true});
    int turn = 0;
    for (const Format format : thoroughly_swept_formats) {
        const int64_t width = round_up(is_quantized(format) ? 96 : 100, info(format).block_elements);
        for (const int64_t tokens : {1, 5, 40}) {
            const auto form = static_cast<Form>(turn++ % 5);
            const bool extras = turn % 2 == 0;
            add_expert_product(sweep, quick, extras ? "extras" : "plain",
                               {form, tokens, format, 6, 2, 72, width, extras, Ids::skewed});
        }
    }
    for (const Format format : briefly_swept_formats()) {
        const int64_t tokens = turn % 2 == 0 ? 1 : 20;
        add_expert_product(sweep, quick, "plain",
                           {static_cast<Form>(turn++ % 5), tokens, format, 6, 2, 80, 256, false, Ids::skewed});
    }
    for (const int64_t tokens : {1, 2, 4, 8, 9, 16, 17, 33, 150}) {
        const SweepSize size = tokens == 1 || tokens == 17 ? quick : full;
        for (const bool extras : {false, true}) {
            const std::string_view kind = extras ? "fused_extras" : "fused";
            add_expert_product(
                sweep, size, kind,
                {gated, tokens, extras ? q8_0 : q4_k, 16, 4, 136, 512, extras, Ids::skewed, extras ? oai : silu});
            add_expert_product(sweep, size, kind,
                               {summed, tokens, extras ? q8_0 : q6_k, 16, 4, 200, 256, extras, Ids::skewed});
        }
    }
    // Enough tokens for each expert that a matrix unit takes them.
    add_expert_product(sweep, small, "crowded", {gated, 35, q4_0, 2, 2, 19, 64, true, Ids::skewed});
    add_expert_product(sweep, quick, "crowded", {gated, 70, q4_k, 4, 2, 136, 512, false, Ids::skewed});
    add_expert_product(sweep, quick, "crowded", {summed, 70, q6_k, 4, 2, 200, 256, true, Ids::skewed});
    for (const op::Activation::Kind kind : {op::Activation::gelu, op::Activation::relu, op::Activation::gelu_erf,
                                            op::Activation::gelu_quick, op::Activation::swiglu_clamp})
        for (const int64_t tokens : {1, 30})
            add_expert_product(sweep, tokens == 1 ? quick : full, fmt::format("kind{}", static_cast<int>(kind)),
                               {gated, tokens, f16, 4, 2, 64, 128, false, Ids::random, {kind, 1.25f}});
    for (const int64_t tokens : {1, 8, 600}) {
        add_expert_product(sweep, full, "real", {gated, tokens, q4_k, 128, 8, 768, 2048, false, Ids::skewed});
        add_expert_product(sweep, full, "real",
                           {summed, tokens, tokens == 8 ? q4_k : q6_k, 128, 8, 2048, 768, true, Ids::skewed});
    }
    add_expert_product(sweep, full, "real", {whole_tokens, 64, q6_k, 128, 8, 768, 2048});
    add_expert_product(sweep, full, "real", {slots, 64, q4_k, 128, 8, 2048, 768});

    // Faults of other engines: a repeated id overran its expert's list, and a table had room for only 256 experts.
    for (const Form form : {whole_tokens, slots, summed})
        for (const int64_t tokens : {3, 50})
            add_expert_product(sweep, quick, "duplicate_ids",
                               {form, tokens, tokens == 3 ? q4_0 : q4_k, 4, 3, 32, 256, false, Ids::repeated});
    for (const int64_t experts : {256, 257, 512, 1024}) {
        add_expert_product(sweep, full, "many", {whole_tokens, 2048, q8_0, experts, 10, 16, 32, false, Ids::highest});
        if (experts % 512 != 256)
            add_expert_product(sweep, quick, "many", {summed, 3, q8_0, experts, 10, 16, 32, false, Ids::highest});
    }
}

struct Layer {
    int64_t tokens;
    Format router, format;
    int64_t experts, hidden, width;
    Route route;
    bool biases = false;
    bool shared = false;  // a dense product of the same norm
};

// A norm, the router and all that follows, as a model has them.
Problem layer_problem(const Layer& layer, Random& random) {
    Problem problem = token_problem(layer.tokens, tolerance_for(layer.format));
    Graph& graph = problem.graph;
    const int64_t width = layer.width, experts = layer.experts;
    const float deviation = 1 / std::sqrt(static_cast<float>(width));
    const std::vector<float> gains = random.uniform(width, 0.8f, 1.2f);
    const std::vector<float> offsets = random.bell(experts, layer.biases ? 0.3f : 0);
    const SharedBytes stored_router = random.stored(layer.router, experts * width, deviation);
    std::vector<float> router(experts * width);
    decode(layer.router, stored_router.bytes.data(), router);

    const Value input = problem.step_input(f32, {Symbol::tokens, width});
    const Value x = graph.apply(rms, {input, problem.constant({width}, gains)});
    Value logits = graph.matmul(x, problem.constant(layer.router, {experts, width}, stored_router, Use::matrix));
    if (layer.biases) logits = graph.add(logits, problem.constant({experts}, offsets));
    const std::vector<Value> routing = graph.apply_all(layer.route, {logits});
    const auto multiply = [&](const Value& rows, int64_t count) {
        return expert_product(problem, layer.format, {experts, count, rows.type.width()}, rows, routing[Route::ids],
                              layer.biases, random);
    };
    const Value hidden = graph.apply(layer.biases ? oai : silu, {multiply(x, layer.hidden), multiply(x, layer.hidden)});
    Value base = input;
    if (layer.shared) {
        const SharedBytes stored = random.stored(layer.format, width * width, deviation);
        base = graph.add(base, graph.matmul(x, problem.constant(layer.format, {width, width}, stored, Use::matrix)));
    }
    graph.add_output(
        graph.add(base, graph.apply(op::WeightedSum{}, {multiply(hidden, width), routing[Route::weights]})));
    for (const Value& output : routing) graph.add_output(output);

    const auto logits_of = [&](const std::vector<float>& row) {
        double squares = 0;
        for (const double value : row) squares += value * value;
        const double scale = 1 / std::sqrt(squares / width + rms.epsilon);
        std::vector<double> sums(offsets.begin(), offsets.end());
        for (int64_t expert = 0; expert < experts; expert++)
            for (int64_t i = 0; i < width; i++) sums[expert] += row[i] * scale * gains[i] * router[expert * width + i];
        return sums;
    };
    for (const int32_t count : counts_up_to(layer.tokens)) {
        problem.add_launch({count});
        problem.feed(input, clear_rows(layer.route, count, width, {}, logits_of, random));
    }
    return problem;
}

void add_layers(SweepBuilder& sweep) {
    const auto add = [&](SweepSize size, std::string_view kind, const Layer& layer) {
        sweep.add(size,
                  fmt::format("experts/layer/{}/{}+{}/{}x{}x{}/t{}", kind, info(layer.router).name,
                              info(layer.format).name, layer.experts, layer.hidden, layer.width, layer.tokens),
                  [layer](Random& random) { return layer_problem(layer, random); });
    };
    add(small, "softmax", {2, f32, f32, 4, 16, 32, {.used = 2, .normalize = true}});
    for (const int64_t tokens : {1, 4, 40}) {
        const SweepSize size = tokens == 4 ? full : quick;
        add(size, "softmax", {tokens, f32, q4_k, 16, 256, 256, {.used = 4, .normalize = true}});
        add(size, "biases", {tokens, f32, q8_0, 8, 96, 160, {4, Route::late_softmax}, true});
        add(size, "shared", {tokens, f16, f16, 12, 40, 64, {3, Route::sigmoid, 3, 2, true, 2.5f}, false, true});
    }
    add(full, "real", {1, f32, q4_k, 128, 768, 2048, {.used = 8, .normalize = true}});
    add(full, "real", {24, f32, q4_k, 128, 768, 2048, {.used = 8, .normalize = true}});
}

}  // namespace

void add_expert_cases(SweepBuilder& sweep) {
    add_routings(sweep);
    add_products(sweep);
    add_layers(sweep);
}

}  // namespace skiff::checks
