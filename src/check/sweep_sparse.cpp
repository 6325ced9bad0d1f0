// Cases for hyper-connections, top-k, sparse attention and what feeds it.
#include <algorithm>
#include <cmath>

#include "check/sparse_problem.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

using enum SweepSize;
using enum Format;

// An op on rows of tokens. A shape that starts with a symbol is fed anew in each launch.
void add_token_op(SweepBuilder& sweep, SweepSize size, const std::string& name, int64_t tokens, const Op& op,
                  const std::vector<Shape>& shapes, const std::function<std::vector<float>(Random&, int64_t)>& fill,
                  double tolerance = f32_tolerance) {
    sweep.add(size, fmt::format("{}/{}/t{}", op_name(op), name, tokens), [=](Random& random) {
        Problem problem = token_problem(tokens, tolerance);
        std::vector<Value> inputs(shapes.size());
        std::ranges::transform(shapes, inputs.begin(), [&](const Shape& shape) {
            return shape[0].is_symbol() ? problem.step_input(f32, shape)
                                        : problem.constant(shape, fill(random, shape[0].size));
        });
        for (const Value& output : problem.graph.apply_all(op, inputs)) problem.graph.add_output(output);
        for (const int32_t count : counts_up_to(tokens)) {
            problem.add_launch({count});
            for (const Value& input : inputs)
                if (input.type.shape[0].is_symbol())
                    problem.feed(input, fill(random, count * input.type.inner_elements()));
        }
        return problem;
    });
}

void add_hyper_connections(SweepBuilder& sweep, SweepSize size, int64_t tokens, int64_t n, int64_t width) {
    const auto fill = [](Random& random, int64_t count) { return random.bell(count, 2); };
    const Dim t = Symbol::tokens;
    const std::string name = fmt::format("{}x{}", n, width);
    add_token_op(sweep, size, name, tokens, op::HyperWeights{n, n == 4 ? 20 : 1, 1e-4f},
                 {{t, (2 + n) * n}, {3}, {(2 + n) * n}}, fill);
    add_token_op(sweep, size, name, tokens, op::GatedSum{0.3f}, {{t, n, width}, {t, n, width}}, fill);
    add_token_op(sweep, size, name, tokens, op::HyperUpdate{}, {{t, width}, {t, n, width}, {t, n}, {t, n, n}}, fill);
    add_token_op(sweep, size, name + "/identity", tokens, op::HyperUpdate{}, {{t, width}, {t, n, width}, {t, n}}, fill);
}

void add_top_k(SweepBuilder& sweep) {
    using Fill = std::function<std::vector<float>(Random&, int64_t)>;
    const auto add = [&](SweepSize size, const std::string& kind, const Fill& fill, int64_t tokens, int64_t width,
                         int64_t k) {
        add_token_op(sweep, size, fmt::format("{}/{}of{}", kind, k, width), tokens, op::TopK{k},
                     {{Symbol::tokens, width}}, fill, 0);
    };
    const auto drawn_from = [](const std::vector<float>& choices) -> Fill {
        return [choices](Random& random, int64_t count) {
            std::vector<float> values(count);
            for (float& value : values) value = choices[random.below(std::ssize(choices))];
            return values;
        };
    };
    const Fill spread = [](Random& random, int64_t count) { return random.bell(count); };
    const Fill close = [](Random& random, int64_t count) { return random.uniform(count, -1.00001f, -1); };
    const Fill special = drawn_from({NAN, -NAN, -INFINITY, INFINITY, 0.0f, -0.0f, -1, 1e-42f});
    add(small, "special", special, 2, 100, 35);
    add(quick, "special", special, 2, 300, 250);
    add(quick, "special", special, 1, 17000, 14000);
    add(quick, "spread", spread, 3, 9, 9);
    add(quick, "spread", spread, 2, 1000, 1);
    add(quick, "spread", spread, 2, 3001, 1025);
    add(quick, "close", close, 1, 17001, 2048);
    add(quick, "equal", drawn_from({2.5f}), 1, 16500, 9000);
    add(quick, "nan", drawn_from({NAN}), 2, 700, 300);
    add(full, "spread", spread, 1, 1 << 20, 2048);
    add(full, "close", close, 300, 40000, 4096);
}

void add_indexer(SweepBuilder& sweep, SweepSize size, const IndexerSetup& setup) {
    const std::string name = fmt::format("indexer/{}/{}x{}/k{}/n{}", info(setup.format).name, setup.heads, setup.width,
                                         setup.op.k, setup.extents[0].length);
    sweep.add(size, name, [setup](Random& random) { return indexer_problem(setup, random); });
}

struct SparseCase {
    SweepSize size;
    std::string name;
    SparseSetup setup;
};

void add_pooling(SweepBuilder& sweep, SweepSize size, op::PoolTokens op, bool gated, int64_t width,
                 const std::vector<Extent>& extents) {
    sweep.add(size, fmt::format("pool_tokens/{}x{}", op.ratio, width), [=](Random& random) {
        PagedProblem step(extents, f32_tolerance);
        const auto group = step.group(random, 1, op.ratio * (op.overlap ? 2 : 1));
        return step.finish(op,
                           {step.plane(group, f32, 1, width, bell(random)),
                            gated ? step.plane(group, f32, 1, width, bell(random, 4)) : Value(),
                            gated ? step.problem().constant({op.ratio, width}, random.bell(op.ratio * width)) : Value(),
                            step.sequences(), group.page_table});
    });
}

// It goes through CacheWrite, whose skipped tokens must leave the plane as it was.
Problem delay_problem(Random& random) {
    constexpr int64_t width = 601, distance = 3;
    PagedProblem step({{5, 5}, {2, 66}, {1, 200}}, 0);
    const auto group = step.group(random, 1, distance + 1);
    std::vector<int32_t> slots(step.tokens(), -1);
    slots[2] = group.slots[1];
    const Value plane = step.problem().graph.apply(
        op::CacheWrite{}, {step.plane(group, f32, 1, width, bell(random)),
                           step.input(f32, {Symbol::tokens, 1, width}, random.bell(step.tokens() * width)),
                           step.input(i32, {Symbol::tokens}, std::move(slots))});
    return step.finish(op::Delay{distance, 7}, {plane, step.sequences(), group.page_table});
}

void add_ngrams(SweepBuilder& sweep, SweepSize size, Format format, int64_t width) {
    sweep.add(size, fmt::format("ngram_embedding/{}", info(format).name), [=](Random& random) {
        constexpr int64_t tokens = 12, length = 4, rows = 90, separator = 250000;
        PagedProblem step({{tokens, tokens}}, f32_tolerance);
        const op::NgramEmbedding op = {{{2, 0, 29}, {3, 29, 31}, {4, 60, 30}},
                                       {random.bits(), random.bits(), random.bits(), random.bits()},
                                       separator};
        return step.finish(
            op, {step.problem().constant(format, {rows, width}, random.stored(format, rows * width, 1), Use::table),
                 step.input(f32, {Symbol::tokens, length},
                            random.integers(tokens * length, separator - 2, separator + 1))});
    });
}

}  // namespace

void add_sparse_cases(SweepBuilder& sweep) {
    add_hyper_connections(sweep, small, 3, 3, 21);
    add_hyper_connections(sweep, quick, 37, 4, 130);
    add_hyper_connections(sweep, quick, 2, 8, 64);
    add_hyper_connections(sweep, full, 257, 4, 4096);
    add_top_k(sweep);

    for (const auto& [size, setup] : std::vector<std::pair<SweepSize, IndexerSetup>>{
             {small, {f16, 6, 24, {5}, {{2, 40}, {1, 3}}}},
             {quick, {f32, 3, 20, {7}, {{4, 70}, {2, 2}}}},
             {quick, {q8_0, 4, 64, {6, 4}, {{18, 18}, {1, 300}, {3, 131}}}},
             {quick, {q4_0, 64, 128, {33}, {{2, 100}}}},
             {quick, {f16, 32, 32, {9}, {{3, 75}}, 1, 0x1p20f}},
             // Its bounds allow so many keys that the scores take several slabs.
             {quick, {f16, 2, 2, {40}, {{11, 90}, {8, 50}}, 2040}},
             {full, {f16, 64, 128, {2048}, {{1, 131072}}}},
             {full, {q8_0, 32, 128, {512, 4}, {{300, 9000}, {1, 20000}}}},
             {full, {f16, 4, 16, {2048}, {{600, 70000}}}}})
        add_indexer(sweep, size, setup);

    for (const SparseCase& test : std::vector<SparseCase>{
             {small, "both_sets", {f16, {}, 3, 1, 20, {0.4f, 12, 2, 1, 5}, 6, {{2, 40}, {1, 1}}}},
             {small, "many_heads", {f16, {}, 9, 1, 40, {0.4f, 20, 2, 1, 3}, 34, {{1, 90}, {1, 1}}}},
             {quick, "many_heads", {q8_0, f16, 24, 2, 160, {0.2f, 144, 1, 4}, 24, {{3, 203}, {2, 2}}}},
             {quick, "latent", {q8_0, {}, 20, 1, 96, {0.2f, 64}, 70, {{3, 150}, {2, 2}}}},
             {quick, "latent_576", {q4_0, {}, 70, 1, 576, {0.1f, 512}, 40, {{1, 100}}}},
             {quick, "runs", {bf16, q4_0, 6, 2, 40, {0.3f, 32, 1, 4}, 20, {{6, 203}, {5, 5}}}},
             {quick, "runs", {q8_0, f16, 4, 4, 32, {0.3f, 50, 1, 3}, 2, {{4, 70}}}},
             {quick, "all_entries", {f16, {}, 4, 1, 64, {0.3f, 64, 3, 1, 70}, 0, {{1, 400}}}},
             {quick, "runs", {q4_1, iq4_nl, 16, 1, 64, {0.3f, 32, 1, 4}, 5, {{2, 70}}}},
             {quick, "runs", {q5_0, q5_1, 16, 1, 64, {0.3f, 32, 1, 4}, 5, {{2, 70}}}},
             {quick, "window_only", {q8_0, {}, 4, 2, 32, {0.3f, 32, 1, 1, 8}, -1, {{12, 12}, {2, 129}}}},
             {full, "latent_576", {f16, {}, 128, 1, 576, {0.1f, 512}, 2048, {{1, 20000}}}},
             {full, "both_sets", {q8_0, {}, 64, 1, 512, {0.1f, 512, 4, 1, 128}, 512, {{40, 9000}, {1, 100}}}}})
        sweep.add(test.size, fmt::format("sparse_attention/{}/{}", test.name, info(test.setup.keys).name),
                  [test](Random& random) { return sparse_problem(test.setup, random); });

    add_pooling(sweep, small, {4, true}, true, 10, {{9, 9}, {3, 69}});
    add_pooling(sweep, quick, {3}, false, 70, {{7, 66}, {1, 3}});
    add_pooling(sweep, quick, {128}, true, 96, {{3, 257}, {1, 127}});
    sweep.add(small, "delay/after_write", delay_problem);
    add_ngrams(sweep, small, f16, 21);
    add_ngrams(sweep, quick, q4_0, 160);
}

}  // namespace skiff::checks
