// Runs on each instruction set that this processor has.
#include <cmath>

#include "backends/cpu/backend.h"
#include "base/strings.h"
#include "check/attention_problem.h"
#include "check/judge.h"
#include "check/run.h"
#include "check/sparse_problem.h"
#include "check/sweep.h"
#include "formats/blocks.h"
#include "support/every_target.h"

namespace skiff::cpu {

namespace {

using namespace checks;
using test::must;
using testing::AssertionResult;

class EveryTarget : public test::OnEveryTarget {
protected:
    static std::unique_ptr<Device> device(int threads = 2) { return must(open(target(), {.threads = threads})); }

    static AssertionResult passes(const Problem& problem) {
        const Outcome outcome = judge(*device(), problem);
        return AssertionResult(outcome.verdict == Outcome::passed) << describe({"the problem"}, outcome);
    }
    static std::vector<float> result(const Problem& problem, int threads) {
        return must(run_problem(*device(threads), problem)).outputs[0][0];
    }
    // A matrix unit takes only larger batches.
    static std::vector<int64_t> few_and_many(int64_t few, int64_t many) {
        return target().routines->batch_product ? std::vector{few, many} : std::vector{few};
    }
};

Problem product(Format format, int64_t width, const SharedBytes& weight, std::vector<float> x) {
    const int64_t tokens = std::ssize(x) / width, rows = std::ssize(weight.bytes) / stored_bytes(format, width);
    Problem problem = {.bounds = {.tokens = tokens, .sequence_tokens = tokens}};
    const Value input = problem.step_input(Format::f32, {Symbol::tokens, width});
    problem.graph.add_output(problem.graph.matmul(input, problem.constant(format, {rows, width}, weight, Use::matrix)));
    problem.add_launch({static_cast<int32_t>(tokens), 1});
    problem.feed(input, std::move(x));
    return problem;
}

SweepSize sweep_size() {
    const std::string name = environment("SKIFF_TEST_SWEEP").value_or("quick");
    if (name != "small" && name != "quick" && name != "full") ADD_FAILURE() << "there is no sweep called " << name;
    return name == "small" ? SweepSize::small : name == "full" ? SweepSize::full : SweepSize::quick;
}

TEST_P(EveryTarget, PassesTheSweep) {
    const std::vector<Case> cases = sweep_cases(sweep_size());
    const Tally tally = must(run_cases(
        cases, [] { return open(target(), {.threads = 2}); }, 1,
        [](const Case& test, const Outcome& outcome) {
            EXPECT_EQ(outcome.verdict, Outcome::passed) << describe(test, outcome);
            return Status();
        }));
    EXPECT_EQ(tally.passed, std::ssize(cases));
}

// These bytes make the largest codes of every format, and equal activations all round to +-127.
TEST_P(EveryTarget, TheLargestProductsDoNotSaturate) {
    constexpr int64_t width = 512, rows = 3;
    for (const FormatInfo& format : all_formats()) {
        if (!block_traits(format.format)) continue;
        for (const uint8_t filler : {0xff, 0x7f, 0x80, 0x77}) {
            // Change only the bytes that keep the f16 factors from being finite.
            std::vector<std::byte> block(format.block_bytes, std::byte{filler}), weight;
            blocks::All::visit(format.format, [&]<class Accessor>(Accessor) {
                for (std::byte& byte : block) {
                    const auto factors = [&] {
                        float minimum = 0;
                        if constexpr (Accessor::traits.has_minimum)
                            minimum = Accessor::block_minimum(HostBlock{block.data()});
                        return std::isfinite(Accessor::block_scale(HostBlock{block.data()})) + std::isfinite(minimum);
                    };
                    const int before = factors();
                    byte = std::byte{0x3c};
                    if (factors() == before) byte = std::byte{filler};
                }
            });
            if (block_traits(format.format)->scale_type == BlockTraits::exponent) block[0] = std::byte{127};
            for (int64_t i = 0; i < rows * width / format.block_elements; i++)
                weight.insert(weight.end(), block.begin(), block.end());
            for (const int64_t tokens : few_and_many(7, 33)) {
                std::vector<float> x(tokens * width);
                for (int64_t i = 0; i < std::ssize(x); i++) x[i] = i / width % 2 ? -1 : 1;
                Problem problem = product(format.format, width, SharedBytes::adopt(weight), x);
                problem.tolerance = f32_tolerance;
                EXPECT_TRUE(passes(problem))
                    << format.name << " filled with " << int{filler} << ", " << tokens << " tokens";
            }
        }
    }
}

TEST_P(EveryTarget, AProductDoesNotDependOnItsBatchOrTheThreads) {
    constexpr int64_t width = 512, rows = 70;
    for (const FormatInfo& format : all_formats()) {
        if (!can_decode(format.format)) continue;
        Random random(format.name);
        const SharedBytes weight = random.stored(format.format, rows * width, 1);
        for (const int64_t tokens : few_and_many(29, 49)) {
            const std::vector<float> x = random.bell(tokens * width);
            const std::vector<float> together = result(product(format.format, width, weight, x), 3);
            const std::vector<float> alone =
                result(product(format.format, width, weight, {x.end() - width, x.end()}), 1);
            EXPECT_EQ(alone, std::vector(together.end() - rows, together.end()))
                << format.name << ", " << tokens << " tokens";
        }
    }
}

// The batch is large enough for a matrix unit, though each expert gets one token.
TEST_P(EveryTarget, NearlyAllSlotsMayHaveNoExpert) {
    constexpr int64_t tokens = 64, experts = 2, rows = 1024, width = 64;
    Random random("idle");
    Problem problem = {.bounds = {.tokens = tokens, .sequence_tokens = tokens}, .tolerance = quantized_tolerance};
    const Value x = problem.step_input(Format::f32, {Symbol::tokens, width});
    const Value ids = problem.step_input(Format::i32, {Symbol::tokens, 1});
    const SharedBytes stored = random.stored(Format::q4_0, experts * rows * width, 1);
    const Value weight = problem.constant(Format::q4_0, {experts, rows, width}, stored, Use::experts);
    problem.graph.add_output(problem.graph.apply(op::ExpertMatMul{}, {x, weight, ids}));
    std::vector<int32_t> chosen(tokens, no_expert);
    chosen[5] = 1;
    chosen[40] = 0;
    problem.add_launch({static_cast<int32_t>(tokens), 1});
    problem.feed(x, random.uniform(tokens * width, -1, 1));
    problem.feed(ids, std::move(chosen));
    const Outcome outcome = judge(*device(1), problem);
    EXPECT_EQ(outcome.verdict, Outcome::passed) << outcome.note;
}

TEST_P(EveryTarget, RepackingGrowsNoFormat) {
    const std::unique_ptr<Device> cpu = device();
    for (const FormatInfo& format : all_formats()) {
        TensorType type = {format.format, {64, 512}};
        type.layout = cpu->layout_for(type, Use::matrix);
        EXPECT_EQ(type.layout != Layout::plain, can_decode(format.format)) << format.name;
        EXPECT_EQ(cpu->bytes_for(type, {}), stored_bytes(format.format, type.elements({}))) << format.name;
    }
}

TEST_P(EveryTarget, RoundingActivationsDoesNotHideNan) {
    constexpr int64_t width = 256;
    for (const Format format : {Format::q4_0, Format::q4_k}) {
        for (const float bad : {NAN, INFINITY}) {
            Random random("nan");
            std::vector<float> x = random.bell(width);
            x[77] = bad;
            for (const float y : result(product(format, width, random.stored(format, 2 * width, 1), x), 1))
                EXPECT_FALSE(std::isfinite(y));
        }
    }
}

TEST_P(EveryTarget, AttentionDoesNotDependOnItsBatchOrTheThreads) {
    constexpr int64_t heads = 5, size = 64, tokens = 30, length = 1100;
    for (const Format format : {Format::f16, Format::q4_0}) {
        for (const int64_t window : {0, 700}) {
            AttentionSetup setup = plain_setup(format, format, heads, 1, size, size);
            setup.attention.window = window;
            Random random("batch");
            const Sequence prompt = random_sequence(setup, tokens, length, random);
            const std::vector<float> together = result(attention_problem(setup, {{prompt}}, random), 1);

            constexpr int64_t token = 7, seen = length - tokens + token + 1;
            const auto row = [&](const std::vector<float>& all) {
                return std::vector(all.begin() + token * heads * size, all.begin() + (token + 1) * heads * size);
            };
            Sequence step = {1, seen, row(prompt.queries), prompt.keys, prompt.values};
            step.keys.resize(seen * size);
            step.values.resize(seen * size);
            EXPECT_EQ(result(attention_problem(setup, {{step}}, random), 3), row(together));
        }
    }
}

TEST_P(EveryTarget, LargeScoresOnQuantizedKeysStayAccurate) {
    for (const Format format : {Format::q8_0, Format::q4_0}) {
        AttentionSetup setup = plain_setup(format, format, 4, 1, 128, 128);
        setup.attention.scale *= 10;
        Random random("large");
        Problem problem = attention_problem(setup, {{random_sequence(setup, 5, 200, random)}}, random);
        problem.tolerance = 1e-3;
        EXPECT_TRUE(passes(problem));
    }
}

TEST_P(EveryTarget, SparseAttentionGivesNanOnlyForTheHeadWhoseQueryHasIt) {
    constexpr int64_t heads = 2, size = 32;
    for (const int32_t length : {5, 300}) {  // one split, and several
        Random random("nan");
        Problem problem = sparse_problem({Format::f16, {}, heads, 1, size, {0.3f, size}, 0, {{1, length}}}, random);
        std::vector<float> queries(heads * size, 1);
        queries[3] = NAN;
        problem.launches[0].feeds[problem.graph.nodes()[0].inputs[op::SparseAttention::queries].id] =
            SharedBytes::adopt(std::move(queries));
        const std::vector<float> y = result(problem, 2);
        for (int64_t i = 0; i < heads * size; i++) EXPECT_EQ(std::isnan(y[i]), i < size) << length << " " << i;
    }
}

RUN_ON_EVERY_TARGET(EveryTarget);

}  // namespace
}  // namespace skiff::cpu
