#include "graph/graph.h"

#include <cmath>

#include "graph/rope_table.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using enum Format;
using test::fails_with;
using test::must;

using enum Symbol;

TensorType floats(Shape shape) { return {f32, std::move(shape)}; }

// The type of the op's result. An input without axes is absent.
Result<TensorType> result_of(const Op& op, const std::vector<TensorType>& types) {
    Graph graph;
    std::vector<Value> inputs(types.size());
    for (size_t i = 0; i < types.size(); i++)
        if (!types[i].shape.empty()) inputs[i] = graph.input("x", types[i]);
    const Value result = graph.apply(op, inputs);
    SKIFF_TRY(graph.status());
    return result.type;
}

std::vector<TensorType> attention_inputs() {
    return {floats({tokens, 8, 64}),
            {q4_0, {3, 2, 64, 64}},
            {f16, {3, 2, 64, 40}},
            {i32, {Symbol::sequences, 4}},
            {i32, {Symbol::page_entries}}};
}

const op::Elementwise sum = {Expression::operand(0) + Expression::operand(1)};

TEST(Graph, InfersResultTypes) {
    EXPECT_EQ(must(result_of(sum, {floats({tokens, 1, 5}), floats({3, 1})})), floats({tokens, 3, 5}));
    EXPECT_EQ(must(result_of(op::Sum{}, {floats({tokens, 3, 5})})), floats({tokens, 3, 1}));
    EXPECT_EQ(must(result_of(op::View{{tokens, 15}}, {floats({tokens, 3, 5})})), floats({tokens, 15}));
    EXPECT_EQ(must(result_of(op::Gather{}, {{q8_0, {9, 64}}, {i32, {Symbol::outputs}}})),
              floats({Symbol::outputs, 64}));
    EXPECT_EQ(must(result_of(op::MatMul{}, {floats({tokens, 256}), {q4_k, {7, 256}}})), floats({tokens, 7}));
    EXPECT_EQ(must(result_of(op::Hadamard{32, 96}, {floats({tokens, 2, 80})})), floats({tokens, 2, 96}));
    EXPECT_EQ(must(result_of(op::Attention{1}, attention_inputs())), floats({tokens, 8, 40}));
}

TEST(Graph, RefusesImpossibleInputs) {
    const auto input = [](TensorType type) {
        Graph graph;
        EXPECT_FALSE(graph.input("weight", std::move(type)));
        return graph.status();
    };
    EXPECT_TRUE(fails_with(input(floats({})), "weight: a tensor needs at least one axis"));
    EXPECT_TRUE(fails_with(input(floats({4, 0})), "empty axis"));
    EXPECT_TRUE(fails_with(input(floats({-4})), "empty axis"));
    EXPECT_TRUE(fails_with(input(floats({4, tokens})), "symbol after its first axis"));
    EXPECT_TRUE(fails_with(input(floats({INT64_MAX, 3})), "too large"));
    EXPECT_TRUE(fails_with(input({q4_0, {4, 48}}), "not whole blocks of 32"));
}

TEST(Graph, NamesEachTypeError) {
    const TensorType x = floats({tokens, 64}), heads = floats({tokens, 2, 64}), slots = {i32, {tokens}};
    const TensorType positions = {i32, {tokens, 1}};
    constexpr int64_t huge = int64_t{1} << 32;
    const struct {
        Op op;
        std::vector<TensorType> inputs;
        std::string_view message;
    } cases[] = {
        {op::View{{tokens, 63}}, {x}, "view: f32[tokens, 64] cannot be seen as [tokens, 63]"},
        {op::View{{1, 64}}, {x}, "cannot be seen"},
        {op::View{{tokens, huge, huge, huge}}, {x}, "cannot be seen"},
        {op::View{{tokens, -8, -8}}, {x}, "cannot be seen"},
        {sum, {x}, "2 operands, and 1 are given"},
        {sum, {x, floats({63})}, "do not broadcast"},
        {sum, {x, floats({Symbol::outputs, 64})}, "do not broadcast"},
        {sum, {floats({tokens}), floats({5, 1})}, "symbol after its first axis"},
        {sum, {x, {f16, {64}}}, "must be f32"},
        {op::Sum{}, {floats({tokens})}, "fixed width"},
        {op::Sum{}, {x, x}, "takes 1 inputs, not 2"},
        {op::Gather{}, {floats({9, 64}), floats({tokens})}, "the index list"},
        {op::Norm{0}, {x, floats({32})}, "the weight is f32[32], not f32[64]"},
        {op::Activation{}, {x, floats({64})}, "up is"},
        {op::MatMul{}, {x}, "the weight is missing"},
        {op::MatMul{}, {x, floats({64, 32})}, "does not fit"},
        {op::MatMul{}, {x, {i32, {8, 64}}}, "supported type"},
        {op::Rope{}, {heads, positions, floats({33, 1})}, "do not fit"},
        {op::Rope{false, 2}, {heads, positions, floats({32, 1})}, "do not fit"},
        {op::Rope{false, INT64_MAX}, {heads, positions, floats({32, 1})}, "do not fit"},
        {op::Rope{}, {heads, positions, floats({32, 4})}, "the position list"},
        {op::Hadamard{48, 96}, {x}, "power of two"},
        {op::Hadamard{32, 96}, {x}, "cannot give width 96"},
        {op::Hadamard{32, INT64_MAX}, {x}, "cannot give width"},
        {op::CacheWrite{}, {{mxfp4, {3, 2, 64, 64}}, heads, slots}, "cannot be stored as mxfp4"},
        {op::CacheWrite{}, {{q8_0, {3, 2, 64, 64}}, heads, slots, heads}, "cannot guide the rounding to q8_0"},
        {op::CacheWrite{}, {{q4_0, {3, 2, 64, 64}}, heads, slots, floats({tokens, 3, 64})}, "query tensor is"},
        {op::CacheWrite{}, {{f16, {3, 2, 32, 64}}, heads, slots}, "pages of 64 tokens"},
        {op::CacheWrite{}, {{f16, {3, 2, 64, 640}}, heads, slots}, "head size 640"},
        {op::CacheWrite{}, {{f16, {3, 4, 64, 64}}, heads, slots}, "x is"},
        {op::Attention{1, true, -1}, attention_inputs(), "window of -1"},
    };
    for (const auto& [op, inputs, message] : cases) EXPECT_TRUE(fails_with(result_of(op, inputs), message)) << message;
}

TEST(Graph, ChecksEachInputOfAttention) {
    const auto with = [](op::Attention::Input slot, TensorType type) {
        std::vector<TensorType> inputs = attention_inputs();
        inputs.resize(op::Attention::input_count);
        inputs[slot] = std::move(type);
        return result_of(op::Attention{1}, inputs);
    };
    EXPECT_TRUE(fails_with(with(op::Attention::queries, floats({tokens, 7, 64})), "do not fit"));
    EXPECT_TRUE(fails_with(with(op::Attention::queries, floats({tokens, 8, 32})), "do not fit"));
    EXPECT_TRUE(fails_with(with(op::Attention::values, {f16, {4, 2, 64, 40}}), "do not fit"));
    EXPECT_TRUE(fails_with(with(op::Attention::sequences, {i32, {Symbol::sequences, 3}}), "four columns"));
    EXPECT_TRUE(fails_with(with(op::Attention::page_table, {}), "the page table is missing"));
    EXPECT_TRUE(fails_with(with(op::Attention::bias, floats({tokens, 2, 100})), "the bias"));
    EXPECT_TRUE(fails_with(with(op::Attention::slopes, floats({2})), "the slope list"));
    EXPECT_TRUE(fails_with(with(op::Attention::sinks, floats({2})), "the sink list"));
}

TEST(Graph, KeepsItsFirstErrorAndBuildsNoFurther) {
    Graph graph;
    const Value x = graph.input("x", floats({tokens, 64}));
    const Value wrong = graph.matmul(x, x);
    EXPECT_FALSE(wrong);
    EXPECT_FALSE(graph.add(x, x));
    graph.add_output(wrong);
    graph.set_error(fail("a later error"));
    EXPECT_TRUE(fails_with(graph.status(), "matmul: "));
    EXPECT_TRUE(graph.nodes().empty());
    EXPECT_TRUE(graph.outputs().empty());
}

using Mode = RopeSettings::Mode;

TEST(RopeTable, ScalesAndDividesFrequencies) {
    const RopeTable table =
        must(make_rope_table({.dims = 4, .base = 16, .scale = 0.5f, .factors = {1, 4}, .inverse = true}));
    EXPECT_EQ(table.type, floats({2, 1}));
    EXPECT_EQ(table.frequencies, (std::vector{-0.5f, -0.03125f}));
    EXPECT_FALSE(table.rope.split_halves);
    EXPECT_EQ(table.rope.magnitude, 1);
}

// For these settings the ramp runs from pair 10 to pair 23.
TEST(RopeTable, YarnStretchesOnlyTheSlowPairs) {
    const RopeTable plain = must(make_rope_table({.dims = 64}));
    const RopeTable yarn = must(make_rope_table({.dims = 64, .scale = 0.25f, .yarn = {1, 4096}}));
    EXPECT_FLOAT_EQ(yarn.frequencies[10], plain.frequencies[10]);
    EXPECT_FLOAT_EQ(yarn.frequencies[11], plain.frequencies[11] * (1 - 0.75f / 13));
    EXPECT_FLOAT_EQ(yarn.frequencies[23], plain.frequencies[23] / 4);
    EXPECT_FLOAT_EQ(yarn.rope.magnitude, 1.1386294f);
}

TEST(RopeTable, GivesEachPairItsAxis) {
    const auto axes = [](Mode mode, int64_t dims, std::array<int64_t, 4> sections) {
        const RopeTable table = must(make_rope_table({.mode = mode, .dims = dims, .sections = sections}));
        std::string text;
        for (size_t at = 0; at < table.frequencies.size(); at++)
            if (table.frequencies[at] != 0) text += std::to_string(at % 4);
        return text;
    };
    EXPECT_EQ(axes(Mode::sections, 12, {1, 2, 0, 3}), "011333");
    EXPECT_EQ(axes(Mode::sections, 12, {1, 2, 1, 0}), "011201");
    EXPECT_EQ(axes(Mode::interleaved_sections, 12, {3, 2, 1, 0}), "012013");
    EXPECT_EQ(must(make_rope_table({.mode = Mode::vision, .dims = 4, .base = 16, .sections = {2, 2}})).frequencies,
              (std::vector<float>{1, 0, 0, 0, 0.25f, 0, 0, 0, 0, 1, 0, 0, 0, 0.25f, 0, 0}));
}

TEST(RopeTable, RefusesWrongSettings) {
    for (const int64_t dims : {int64_t{0}, int64_t{7}, int64_t{-2}, int64_t{1} << 40})
        EXPECT_TRUE(fails_with(make_rope_table({.dims = dims}), "cannot turn"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .offset = -1}), "offset"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .base = NAN}), "base"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .scale = 0}), "scale"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .magnitude = INFINITY}), "magnitude"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .yarn = {1, 0}}), "YaRN"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .factors = {1}}), "1 frequency factors for 2 pairs"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .factors = {1, 0}}), "must be positive"));
    EXPECT_TRUE(fails_with(make_rope_table({.mode = Mode::sections, .dims = 4}), "sections"));
    EXPECT_TRUE(fails_with(make_rope_table({.dims = 4, .scale = 1e30f, .factors = {1e-30f, 1}}), "not finite"));
}

}  // namespace
}  // namespace skiff
