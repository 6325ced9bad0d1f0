// Dense products with one token in every weight type, and the parts of a mixture by its number of experts.
#include <cmath>

#include "cases.h"
#include "check/evaluate.h"
#include "check/sweep_builder.h"

namespace skiff::bench {
namespace {

using namespace checks;

Problem matvec_of(Format format, int64_t rows, const SharedBytes& stored, const std::vector<float>& input) {
    Problem problem = token_problem(1, tolerance_for(format));
    const auto width = static_cast<int64_t>(input.size());
    const Value x = problem.step_input(Format::f32, {Symbol::tokens, width});
    problem.graph.add_output(problem.graph.matmul(x, problem.constant(format, {rows, width}, stored, Use::matrix)));
    problem.add_launch({1});
    problem.feed(x, input);
    return problem;
}

// Its rows repeat, so that the reference has few to work out. No tile or stride divides their period.
Problem large_matvec(Format format, int64_t rows, int64_t width, Random& random) {
    constexpr int64_t period = 509;
    const SharedBytes some = random.stored(format, period * width, 1 / std::sqrt(static_cast<float>(width)));
    const std::vector<float> input = random.bell(width);
    std::vector<std::byte> all;
    const size_t size = stored_bytes(format, rows * width);
    all.reserve(size + some.bytes.size());
    while (all.size() < size) all.insert(all.end(), some.bytes.begin(), some.bytes.end());
    all.resize(size);
    Problem problem = matvec_of(format, rows, SharedBytes::adopt(std::move(all)), input);
    if (const Result<std::vector<Outputs>> known = evaluate(matvec_of(format, period, some, input))) {
        std::vector<float>& expected = problem.launches[0].expected.emplace_back(rows);
        for (int64_t row = 0; row < rows; row++) expected[row] = (*known)[0][0][row % period];
    }
    return problem;
}

constexpr int64_t experts_used = 8, model_width = 2048, expert_width = 256;

Problem routing_of(int64_t experts, int32_t tokens, Random& random) {
    Problem problem = token_problem(tokens, f32_tolerance);
    const Value x = problem.step_input(Format::f32, {Symbol::tokens, experts});
    for (const Value& output : problem.graph.apply_all(op::Route{.used = experts_used, .normalize = true}, {x}))
        problem.graph.add_output(output);
    std::vector<float> logits;
    for (int32_t token = 0; token < tokens; token++)
        for (const int32_t rank : random.permutation(experts)) logits.push_back(0.01f * static_cast<float>(rank));
    problem.add_launch({tokens});
    problem.feed(x, std::move(logits));
    return problem;
}

// Gate and up with their activation, or else down with the weighted sum.
Problem expert_products_of(int64_t experts, int32_t tokens, bool is_down, Random& random) {
    constexpr Format format = Format::q4_k;
    Problem problem = token_problem(tokens, tolerance_for(format));
    Graph& graph = problem.graph;
    const int64_t rows = is_down ? model_width : expert_width, width = is_down ? expert_width : model_width;
    const Value x = problem.step_input(
        Format::f32, is_down ? Shape{Symbol::tokens, experts_used, width} : Shape{Symbol::tokens, width});
    const Value ids = problem.step_input(Format::i32, {Symbol::tokens, experts_used});
    const auto multiply = [&] {
        const SharedBytes stored =
            random.stored(format, experts * rows * width, 1 / std::sqrt(static_cast<float>(width)));
        return graph.apply(op::ExpertMatMul{},
                           {x, problem.constant(format, {experts, rows, width}, stored, Use::experts), ids});
    };
    problem.add_launch({tokens});
    problem.feed(x, random.uniform(tokens * x.type.inner_elements(), -1.7f, 1.7f));
    std::vector<int32_t> chosen;
    for (int32_t token = 0; token < tokens; token++) {
        const std::vector<int32_t> order = random.permutation(experts);
        chosen.insert(chosen.end(), order.begin(), order.begin() + experts_used);
    }
    problem.feed(ids, std::move(chosen));
    if (is_down) {
        const Value mix = problem.step_input(Format::f32, {Symbol::tokens, experts_used});
        problem.feed(mix, random.uniform(tokens * experts_used, 0, 0.25f));
        graph.add_output(graph.apply(op::WeightedSum{}, {multiply(), mix}));
    } else {
        graph.add_output(graph.apply(op::Activation{op::Activation::silu}, {multiply(), multiply()}));
    }
    return problem;
}

}  // namespace

void add_matvecs(std::vector<Benchmark>& list) {
    // Five times an H100's cache, which would otherwise hold the matrix from one run to the next.
    constexpr int64_t width = 8192, bytes = 256 << 20, row_step = 256;
    for (const FormatInfo& type : all_formats()) {
        if (!can_decode(type.format)) continue;
        const int64_t row_bytes = stored_bytes(type.format, width), rows = bytes / row_bytes / row_step * row_step;
        list.push_back(
            {.name = fmt::format("matvec/{}", type.name),
             .op = op::MatMul::name,
             .make = [format = type.format, rows](Random& random) { return large_matvec(format, rows, width, random); },
             .reading = Reading{rows * row_bytes, 8 * row_bytes >= 4 * width ? 2.1e12 : 1.5e12}});
    }
}

// Each expert meets 16 tokens of a prompt on average. So a token costs the same work whatever the number of experts,
// and its time may grow by a fifth. The router's work does grow, and has no goal.
void add_experts(std::vector<Benchmark>& list) {
    constexpr int64_t fewest = 128;
    for (const bool is_prompt : {false, true}) {
        for (const std::string_view part : {"route", "gate and up", "down"}) {
            const auto tokens = [=](int64_t experts) {
                return static_cast<int32_t>(is_prompt ? 16 * experts / experts_used : 1);
            };
            const auto name = [&](int64_t experts) {
                const std::string step = is_prompt ? fmt::format("prompt of {}", tokens(experts)) : "generation";
                return fmt::format("experts/{}/{} of {} experts", step, part, experts);
            };
            for (const int64_t experts : {fewest, 4 * fewest, max_experts}) {
                const bool is_route = part == "route";
                const auto make = [=, count = tokens(experts)](Random& random) {
                    return is_route ? routing_of(experts, count, random)
                                    : expert_products_of(experts, count, part == "down", random);
                };
                list.push_back({name(experts), is_route ? op::Route::name : op::ExpertMatMul::name, make});
                if (!is_route && experts > fewest)
                    list.back().goal = {name(fewest), tokens(fewest) / (1.2 * tokens(experts))};
            }
        }
    }
}

}  // namespace skiff::bench
