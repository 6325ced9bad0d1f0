#include "graph/passes.h"

#include "check/evaluate.h"
#include "check/judge.h"
#include "check/random.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using op::MatMul;
using Prepare = op::PrepareAttention;
using test::must;

using enum Symbol;
constexpr op::Norm rms = {1e-5f};
constexpr op::Activation silu = {op::Activation::silu};

const Claims everything = [](const Node&) { return true; };
const Claims nothing = [](const Node&) { return false; };

std::string names(const Graph& graph) {
    std::string text;
    for (const Node& node : graph.nodes()) text += fmt::format("{}{}", text.empty() ? "" : " ", op_name(node.op));
    return text;
}

// Every node is well typed, and every value is made before it is used.
void expect_valid(const Graph& graph) {
    std::vector<bool> made(graph.value_count());
    for (const Graph::Input& input : graph.inputs()) made[input.value.id] = true;
    for (const Node& node : graph.nodes()) {
        for (const Value& input : node.inputs) EXPECT_TRUE(!input || made[input.id]) << op_name(node.op);
        const std::vector<TensorType> types = must(check(node.op, node.inputs));
        ASSERT_EQ(types.size(), node.outputs.size());
        for (size_t i = 0; i < types.size(); i++) {
            EXPECT_EQ(types[i], node.outputs[i].type);
            made[node.outputs[i].id] = true;
        }
    }
    for (const Value& output : graph.outputs()) EXPECT_TRUE(made[output.id]);
}

class Fusion : public testing::Test {
protected:
    Value floats(Shape shape) { return graph.input("x", {Format::f32, std::move(shape)}); }
    Value integers(Shape shape) { return graph.input("i", {Format::i32, std::move(shape)}); }
    Value weight(int64_t rows = 64) { return graph.input("w", {Format::q8_0, {rows, 64}}); }
    Value cache() { return graph.input("cache", {Format::q4_0, {2, 2, page_tokens, 32}}); }
    Value heads() { return floats({tokens, 2, 32}); }
    Value write(const Value& pages, const Value& rows) { return graph.apply(op::CacheWrite{}, {pages, rows, slots}); }
    Value rotate(const Value& rows) { return graph.apply(op::Hadamard{32, 32}, {rows}); }
    Value rope(const Value& rows) { return graph.apply(op::Rope{}, {rows, positions, frequencies}); }
    Value attend(const Value& queries, const Value& keys, const Value& values) {
        return graph.apply(op::Attention{1},
                           {queries, keys, values, integers({Symbol::sequences, 4}), integers({Symbol::page_entries})});
    }

    // Fuses for a device that claims `claims`, having checked that one that declines everything keeps the graph.
    std::string fused(const std::vector<Value>& outputs, const Claims& claims = everything) {
        for (const Value& output : outputs) graph.add_output(output);
        must(graph.status());
        Graph declined = graph;
        fuse(declined, nothing);
        EXPECT_EQ(names(declined), names(graph));
        fuse(graph, claims);
        expect_valid(graph);
        return names(graph);
    }

    const Node& node(int index = 0) const { return graph.nodes().at(index); }
    int input_id(int slot, int index = 0) const { return node(index).inputs[slot].id; }

    Graph graph;
    Value x = floats({tokens, 64});
    Value slots = integers({tokens}), positions = integers({tokens, 1}), frequencies = floats({16, 1});
};

TEST_F(Fusion, TakesBiasAndResidualFromEitherSide) {
    const Value bias = floats({64}), residual = floats({tokens, 64});
    ASSERT_EQ(fused({graph.add(residual, graph.add(graph.matmul(x, weight()), bias))}), "matmul");
    EXPECT_EQ(input_id(MatMul::bias), bias.id);
    EXPECT_EQ(input_id(MatMul::residual), residual.id);
}

TEST_F(Fusion, TakesOneBiasAndOneResidualOnly) {
    const Value bias = floats({64});
    const Value two_biases = graph.add(graph.add(graph.matmul(x, weight()), bias), floats({64}));
    const Value other = floats({tokens, 64});
    const Value two_residuals = graph.add(graph.add(graph.matmul(other, weight()), x), other);
    ASSERT_EQ(fused({two_biases, two_residuals}), "matmul elementwise matmul elementwise");
    EXPECT_EQ(input_id(MatMul::bias), bias.id);
    EXPECT_EQ(input_id(MatMul::residual, 2), x.id);
}

TEST_F(Fusion, LeavesOtherArithmetic) {
    const Value column = graph.add(graph.matmul(x, weight()), floats({tokens, 1}));
    const Value scaled =
        graph.map(Expression::operand(0) * Expression::operand(1), {graph.matmul(column, weight()), floats({64})});
    EXPECT_EQ(fused({scaled}), "matmul elementwise matmul elementwise");
}

TEST_F(Fusion, JoinsANormWithItsResidualAndOneNumber) {
    const Expression product = Expression::operand(0) * Expression::operand(1);
    const auto branch = [&](const Value& scale) {
        return graph.map(product, {graph.add(x, graph.apply(rms, {x})), scale});
    };
    EXPECT_EQ(fused({branch(floats({1})), branch(floats({64})), graph.add(graph.apply(rms, {x}), floats({64}))}),
              "residual_norm residual_norm elementwise norm elementwise");
}

TEST_F(Fusion, MergesExpressionsUnlessThatRepeatsWork) {
    const Expression a = Expression::operand(0), b = Expression::operand(1);
    const Value y = floats({tokens, 64});
    const Value chain = graph.map(a / b, {y, graph.map(tanh(a), {graph.map(a - b, {x, y})})});
    const Value squared = graph.map(a * a, {graph.map(exp(a), {x})});
    const Value broadcast = graph.add(x, graph.map(exp(a), {floats({64})}));
    for (const Value& output : {chain, squared, broadcast}) graph.add_output(output);
    fuse(graph, everything);
    expect_valid(graph);
    EXPECT_EQ(graph.nodes().size(), 5);
    EXPECT_EQ(node().as<op::Elementwise>()->expression, b / tanh(a - b));
    EXPECT_EQ(std::pair(input_id(0), input_id(1)), std::pair(x.id, y.id));
}

TEST_F(Fusion, KeepsValuesThatHaveAnotherUse) {
    const Value normed = graph.apply(rms, {x});
    const Value product = graph.matmul(normed, weight());
    EXPECT_EQ(fused({normed, product, graph.apply(silu, {product})}), "norm matmul activation");
}

TEST_F(Fusion, JoinsThreeSiblingsUnderTheirNorm) {
    const Value norm_weight = floats({64}), bias = floats({8});
    const Value normed = graph.apply(rms, {x, norm_weight});
    const Value q = graph.matmul(normed, weight(32));
    const Value k = graph.add(graph.matmul(normed, weight(8)), bias);
    const Value v = graph.matmul(normed, weight(16));
    ASSERT_EQ(fused({q, k, v}), "matmul");
    EXPECT_EQ(input_id(MatMul::x), x.id);
    EXPECT_EQ(input_id(MatMul::norm_weight), norm_weight.id);
    for (int i = 0; i < 3; i++) EXPECT_EQ(input_id(MatMul::bias + i), node().outputs[i].id == k.id ? bias.id : -1);
}

TEST_F(Fusion, LeavesAFourthSiblingAndSoTheNorm) {
    const Value normed = graph.apply(rms, {x});
    std::vector<Value> products(4);
    for (Value& product : products) product = graph.matmul(normed, weight());
    EXPECT_EQ(fused(products), "norm matmul matmul");
}

TEST_F(Fusion, DoesNotJoinAProductWithOneThatNeedsIt) {
    const Value square = floats({64, 64});
    EXPECT_EQ(fused({graph.matmul(square, graph.matmul(square, weight()))}), "matmul matmul");
}

TEST_F(Fusion, PutsTheGateFirstWhicheverCameFirst) {
    const Value up_weight = weight(), gate_weight = weight(), up_bias = floats({64});
    const Value up = graph.add(graph.matmul(x, up_weight), up_bias);
    ASSERT_EQ(fused({graph.apply(silu, {graph.matmul(x, gate_weight), up})}), "matmul");
    EXPECT_TRUE(node().as<MatMul>()->activation);
    EXPECT_EQ(input_id(MatMul::weight), gate_weight.id);
    EXPECT_EQ(input_id(MatMul::weight + 1), up_weight.id);
    EXPECT_EQ(input_id(MatMul::bias), -1);
    EXPECT_EQ(input_id(MatMul::bias + 1), up_bias.id);
}

TEST_F(Fusion, DoesNotMoveAnAddendAcrossAnActivation) {
    const Value bias_after = graph.add(graph.apply(silu, {graph.matmul(x, weight())}), floats({64}));
    const Value residual_before = graph.apply(silu, {graph.add(graph.matmul(bias_after, weight()), x)});
    EXPECT_EQ(fused({residual_before}), "matmul elementwise matmul activation");
}

TEST_F(Fusion, TakesOnlyWhatTheDeviceClaims) {
    const Value hidden = graph.apply(silu, {graph.matmul(graph.apply(rms, {x}), weight())});
    const auto no_norm = [](const Node& candidate) { return !candidate.as<MatMul>() || !candidate.as<MatMul>()->norm; };
    EXPECT_EQ(fused({hidden}, no_norm), "norm matmul");
}

TEST_F(Fusion, JoinsEverythingAroundAttention) {
    const Value q = heads(), k = heads(), v = heads(), key_norm = floats({32}), key_cache = cache();
    const Value queries = rotate(rope(graph.apply(rms, {q, floats({32})})));
    const Value keys = write(key_cache, rotate(rope(graph.apply(rms, {k, key_norm}))));
    ASSERT_EQ(fused({rotate(attend(queries, keys, write(cache(), rotate(v))))}), "prepare_attention attention");
    const Prepare& prepare = *node().as<Prepare>();
    for (const Prepare::Steps& steps : {prepare.query, prepare.key})
        EXPECT_TRUE(steps.norm && steps.rope && steps.rotation);
    EXPECT_TRUE(prepare.value.rotation && !prepare.value.rope && !prepare.value.norm);
    EXPECT_EQ(input_id(Prepare::queries), q.id);
    EXPECT_EQ(input_id(Prepare::keys), k.id);
    EXPECT_EQ(input_id(Prepare::values), v.id);
    EXPECT_EQ(input_id(Prepare::key_norm), key_norm.id);
    EXPECT_EQ(input_id(Prepare::key_cache), key_cache.id);
    EXPECT_TRUE(node(1).as<op::Attention>()->output_rotation);
}

TEST_F(Fusion, PreparationTakesKeysThatItsQueriesGuide) {
    const Value queries = rotate(rope(heads()));
    const Value keys = graph.apply(op::CacheWrite{}, {cache(), rotate(heads()), slots, queries});
    ASSERT_EQ(fused({attend(queries, keys, write(cache(), heads()))}), "prepare_attention attention");
    EXPECT_TRUE(node().as<Prepare>()->guided && node().as<Prepare>()->query.rope);
}

TEST_F(Fusion, LeavesKeysThatOtherQueriesGuide) {
    const Value queries = rope(heads());
    const Value keys = graph.apply(op::CacheWrite{}, {cache(), heads(), slots, heads()});
    EXPECT_EQ(fused({attend(queries, keys, write(cache(), heads()))}), "rope cache_write cache_write attention");
}

TEST_F(Fusion, LeavesStepsThatPreparationCannotDo) {
    const Value queries = rope(graph.apply(op::Norm{1e-5f, true}, {heads(), floats({32})}));
    const Value keys = write(cache(), graph.apply(op::Rope{}, {heads(), positions, floats({16, 1})}));
    EXPECT_EQ(fused({attend(queries, keys, write(cache(), rope(heads())))}),
              "norm rope rope prepare_attention attention");
}

TEST_F(Fusion, LeavesWritesWhenQueriesHaveNoSteps) {
    const Value keys = write(cache(), heads());
    EXPECT_EQ(fused({attend(heads(), keys, write(cache(), heads()))}), "cache_write cache_write attention");
}

TEST_F(Fusion, AResidualDoesNotPullAWriteAheadOfAnEarlierRead) {
    const Value keys = cache(), values = cache();
    const Value product = graph.matmul(x, weight());
    const Value before = attend(heads(), keys, values);
    const Value after = graph.view(attend(heads(), write(keys, heads()), values), {tokens, 64});
    EXPECT_EQ(fused({before, graph.add(product, after)}), "attention cache_write attention view matmul");
}

TEST_F(Fusion, PreparationDoesNotPullAWriteAheadOfAnEarlierRead) {
    const Value values = cache();
    const Value keys = write(cache(), heads());
    const Value before = attend(heads(), cache(), values);
    const Value new_values = write(values, heads());
    EXPECT_EQ(fused({before, attend(rope(heads()), keys, new_values)}), "attention prepare_attention attention");
}

TEST_F(Fusion, DropsUnusedNodesButNotWrites) {
    graph.apply(rms, {x});
    write(cache(), rotate(heads()));
    fuse(graph, everything);
    EXPECT_EQ(names(graph), "hadamard cache_write");
}

TEST_F(Fusion, AnUnusedNodeIsNeitherJoinedNorInTheWay) {
    const Value product = graph.matmul(x, weight());
    graph.matmul(x, weight());
    graph.apply(rms, {product});
    graph.add_output(graph.apply(silu, {product}));
    fuse(graph, everything);
    ASSERT_EQ(names(graph), "matmul");
    EXPECT_EQ(MatMul::weight_count(node().inputs), 1);
}

void expect_decomposition_agrees(const Op& op, const std::vector<Shape>& shapes) {
    checks::Random random("decompose");
    checks::Problem problem;
    std::vector<Value> inputs(shapes.size());
    for (size_t i = 0; i < shapes.size(); i++)
        if (!shapes[i].empty())
            inputs[i] =
                problem.constant(shapes[i], random.uniform(TensorType{Format::f32, shapes[i]}.elements({}), -4, 6));
    problem.graph.add_output(problem.graph.apply(op, inputs));
    problem.add_launch({});
    const std::vector<float> expected = must(checks::evaluate(problem))[0][0];

    decompose(problem.graph, everything);
    EXPECT_EQ(names(problem.graph), op_name(op));
    decompose(problem.graph, [](const Node&) { return false; });
    expect_valid(problem.graph);
    for (const Node& node : problem.graph.nodes()) EXPECT_TRUE(node.as<op::Elementwise>() || node.as<op::Sum>());
    EXPECT_LT(checks::relative_error(must(checks::evaluate(problem))[0][0], expected), 1e-7);
}

TEST(Copies, MoveElementsAsNumPyDoes) {
    checks::Problem problem;
    Graph& graph = problem.graph;
    const Value x = problem.constant({1, 2, 3}, {0, 1, 2, 3, 4, 5}), last = graph.slice(x, -1, 2, 1);
    for (const Value& output : {graph.slice(x, 1, 1, 1), graph.permute(x, {0, 2, 1}), graph.broadcast(last, {1, 2, 2}),
                                graph.concat({last, x}, -1)})
        graph.add_output(output);
    problem.add_launch({});
    const checks::Outputs wanted = {{3, 4, 5}, {0, 3, 1, 4, 2, 5}, {2, 2, 5, 5}, {2, 0, 1, 2, 5, 3, 4, 5}};
    EXPECT_EQ(must(checks::evaluate(problem))[0], wanted);

    const auto refuses = [&](const std::function<void(Graph&)>& build, std::string_view message) {
        Graph other = graph;
        build(other);
        return test::fails_with(other.status(), message);
    };
    EXPECT_TRUE(refuses([&](Graph& other) { other.slice(x, 2, 2, 2); }, "no slice"));
    EXPECT_TRUE(refuses([&](Graph& other) { other.permute(x, {1, 0, 2}); }, "does not permute"));
    EXPECT_TRUE(refuses([&](Graph& other) { other.broadcast(x, {1, 4, 3}); }, "cannot be repeated"));
    EXPECT_TRUE(refuses([&](Graph& other) { other.concat({last, x}, 1); }, "a part is"));
    EXPECT_TRUE(refuses([&](Graph& other) { other.apply(op::Copy{{{3, 2}}, 2}, {x}); }, "not within"));
}

TEST(Decomposition, NormsAgreeWithTheEvaluator) {
    for (const bool centered : {false, true})
        for (const Shape& weight : {Shape{}, Shape{20}})
            for (const Shape& bias : {Shape{}, Shape{20}})
                expect_decomposition_agrees(op::Norm{0.5f, centered}, {{3, 2, 20}, weight, bias});
}

TEST(Decomposition, ActivationsAgreeWithTheEvaluator) {
    for (const auto kind : {op::Activation::silu, op::Activation::gelu})
        for (const Shape& up : {Shape{}, Shape{3, 50}})
            expect_decomposition_agrees(op::Activation{kind}, {{3, 50}, up});
}

}  // namespace
}  // namespace skiff
