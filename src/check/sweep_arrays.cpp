// Cases for the ops that serve programs of tensors.
#include <cmath>

#include "check/sweep_builder.h"
#include "graph/arrays/array.h"

namespace skiff::checks {
namespace {

using arrays::Sizes;
using enum SweepSize;

// Makes one input. An empty one leaves the slot absent.
using Operand = std::function<Value(Problem&, Random&)>;

Operand filled(const Sizes& sizes, const std::function<std::vector<float>(Random&, int64_t)>& draw) {
    return [=](Problem& problem, Random& random) {
        return problem.constant(arrays::shape_of(sizes), draw(random, arrays::count_of(sizes)));
    };
}

Operand between(const Sizes& sizes, float low = -2, float high = 2) {
    return filled(sizes, [=](Random& random, int64_t count) { return random.uniform(count, low, high); });
}

// Whole numbers, so that they tie, and a few of each of `odd`.
Operand whole(const Sizes& sizes, int least, int most, const std::vector<float>& odd = {}) {
    return filled(sizes, [=](Random& random, int64_t count) {
        std::vector<float> values = random.integers(count, least, most);
        for (size_t i = 0; i < 3 * odd.size(); i++) values[random.below(count)] = odd[i % odd.size()];
        return values;
    });
}

Operand stored(Format format, const Sizes& sizes, std::optional<Use> use = {}) {
    return [=](Problem& problem, Random& random) {
        return problem.constant(format, arrays::shape_of(sizes), random.stored(format, arrays::count_of(sizes), 1),
                                use);
    };
}

void add_array_op(SweepBuilder& sweep, SweepSize size, const std::string& name, const Op& op,
                  const std::vector<Operand>& operands, double tolerance = f32_tolerance) {
    sweep.add(size, fmt::format("{}/{}", op_name(op), name), [=](Random& random) {
        Problem problem = {.tolerance = tolerance};
        std::vector<Value> inputs(operands.size());
        for (size_t i = 0; i < inputs.size(); i++)
            if (operands[i]) inputs[i] = operands[i](problem, random);
        for (const Value& output : problem.graph.apply_all(op, inputs))
            problem.graph.add_output(arrays::Array(problem.graph, output).floats().value());
        problem.add_launch({});
        return problem;
    });
}

void add_movements(SweepBuilder& sweep) {
    add_array_op(sweep, small, "301", op::Iota{301}, {}, 0);
    add_array_op(sweep, small, "fractions", op::Convert{}, {between({5, 33}, -100, 100)}, 0);
    add_array_op(sweep, quick, "far", op::Convert{}, {whole({50}, -9, 9, {NAN, INFINITY, -INFINITY, 0x1p31f, -3e9f})},
                 0);
    add_array_op(sweep, small, "longer", op::Clone{Format::f16, {3, 16}}, {stored(Format::f16, {3, 7})}, 0);
    add_array_op(sweep, quick, "shorter", op::Clone{Format::q4_0, {3, 32}}, {stored(Format::q4_0, {4, 64})}, 0);

    add_array_op(sweep, small, "windows", op::Fold{{{{3, 22}, {4, 2}, {3, 11}, {3, 1}}, 1}, 80},
                 {between({2, 3, 4, 3, 3})});
    add_array_op(sweep, quick, "padding", op::Fold{{{{3, 10}, {7, 1}}, 12}, 50}, {between({1, 3, 7})}, 0);
    add_array_op(sweep, quick, "repeats", op::Fold{{{{4, 0}, {5, 3}, {2, 3}}}, 17}, {between({3, 4, 5, 2})});

    const std::vector<float> outside = {-5, 1e9f, NAN};
    for (const Sizes& list : {Sizes{3, 11, 5}, {1, 11, 1}, {3, 11, 1}, {1, 11, 5}}) {
        const std::string name = fmt::format("{}x{}", list[0], list[2]);
        const SweepSize size = list == Sizes{3, 11, 5} ? small : quick;
        add_array_op(sweep, size, name, op::Take{}, {between({3, 7, 5}), whole(list, 0, 6, outside)}, 0);
        add_array_op(sweep, size, name, op::ScatterAdd{7}, {between({3, 11, 5}), whole(list, 0, 5, {-5})});
    }
}

void add_orders(SweepBuilder& sweep) {
    using arrays::in0;
    using arrays::in1;
    add_array_op(sweep, small, "3x100", op::Maximum{}, {between({5, 3, 100}, -9, -1)}, 0);
    add_array_op(sweep, quick, "4099", op::Maximum{}, {whole({3, 4099}, -9000, 9000, {NAN, -INFINITY})}, 0);
    const std::vector<float> special = {NAN, INFINITY, -INFINITY, -0.0f};
    add_array_op(sweep, small, "7", op::Sort{}, {whole({6, 7}, -2, 2, special)}, 0);
    add_array_op(sweep, quick, "1", op::Sort{}, {between({2, 1})}, 0);
    add_array_op(sweep, quick, "descending/100", op::Sort{true}, {whole({3, 100}, -20, 20, special)}, 0);
    add_array_op(sweep, full, "descending/151936", op::Sort{true}, {between({1, 151936})}, 0);
    const Expression compared =
        where(less(in0, in1), floor(in0 / 2), equal(in0, in1) + 2 * less_equal(in1, detach(in0) - 1));
    add_array_op(sweep, small, "comparisons", op::Elementwise{compared}, {whole({4, 50}, -3, 3), whole({50}, -3, 3)},
                 0);
    add_array_op(sweep, quick, "waves", op::Elementwise{sin(in0) + cos(in1)},
                 {between({4, 50}, -900, 900), between({50})});
}

void add_convolution(SweepBuilder& sweep, SweepSize size, const std::string& name, int64_t batches, int64_t filters,
                     const op::Convolution& op, Format format = Format::f32) {
    add_array_op(sweep, size, name, op,
                 {between({batches, op.image_elements()}), stored(format, {filters, op.terms()})});
}

// A device may round the images to f16, which these survive although two in three lie far outside its range.
void add_f16_convolution(SweepBuilder& sweep, SweepSize size, const std::string& name, int64_t batches, int64_t filters,
                         const op::Convolution& op, std::optional<Use> use = Use::filters) {
    const Operand images = filled({batches, op.image_elements()}, [=](Random& random, int64_t count) {
        std::vector<float> values = random.integers(count, -2000, 2000);
        constexpr std::array scales = {0x1p20f, 0x1p-40f, 1.0f};
        for (int64_t i = 0; i < count; i++) values[i] *= scales[i / op.image_elements() % scales.size()];
        return values;
    });
    const Sizes weight = {filters, op.channels / op.groups, op.terms() * op.groups / op.channels};
    add_array_op(sweep, size, name, op, {images, stored(Format::f16, weight, use)});
}

void add_windowed_products(SweepBuilder& sweep) {
    add_convolution(sweep, small, "1d", 2, 3, {{{12, 3, 2, 2, 2}}, 2});
    add_convolution(sweep, quick, "2d/tiles", 2, 70, {{{7, 3, 1, 1}, {9, 3, 2, 1}}, 5});
    add_convolution(sweep, quick, "2d/f16", 1, 16, {{{6, 1}, {5, 1}}, 40}, Format::f16);
    add_convolution(sweep, quick, "2d/depthwise", 2, 12, {{{8, 3, 1, 1}, {8, 3, 1, 1}}, 6, 6});
    add_convolution(sweep, quick, "3d/groups", 1, 4, {{{4, 2}, {7, 3, 3}, {1, 3, 1, 3}}, 6, 2});
    add_f16_convolution(sweep, quick, "f16/uneven", 3, 70, {{{7, 3, 1, 1}, {15, 3, 2, 2, 2}}, 35});
    add_f16_convolution(sweep, quick, "f16/1d", 1, 32, {{{150, 2}}, 64});
    add_f16_convolution(sweep, full, "f16/plain_filters", 3, 130, {{{7, 3, 1, 1}, {15, 3, 2, 2}}, 40}, std::nullopt);
    add_f16_convolution(sweep, full, "f16/groups", 3, 64, {{{7, 3, 1, 1}, {9, 3}}, 32, 2});
    add_f16_convolution(sweep, full, "f16/resnet", 3, 128, {{{28, 3, 1, 1}, {28, 3, 1, 1}}, 128});
    add_f16_convolution(sweep, full, "f16/strided", 3, 64, {{{14, 3, 2, 1}, {13, 3, 2, 1}}, 200});
    add_f16_convolution(sweep, full, "f16/one_tap", 4, 40, {{{9, 1, 2}, {10, 1, 3, 1}}, 136});
    add_f16_convolution(sweep, full, "f16/wide", 3, 33, {{{4, 3, 1, 2, 2}, {300, 3, 1, 1}}, 17});
    add_f16_convolution(sweep, full, "f16/padded", 3, 32, {{{1, 2, 1, 4}, {6, 5, 1, 7}}, 16});
    add_f16_convolution(sweep, full, "f16/25_taps", 3, 32, {{{11, 5, 3}, {9, 5, 1, 2}}, 24});
    add_f16_convolution(sweep, full, "f16/many_places", 9, 32, {{{56, 3, 1, 1}, {56, 2}}, 16});
    // CUDA sizes its blocks by the number of places, filters and phases, which these vary.
    add_f16_convolution(sweep, full, "f16/32_strided", 32, 65, {{{56, 3, 2, 1}, {56, 3, 2, 1}}, 50});
    add_f16_convolution(sweep, full, "f16/16_large", 16, 32, {{{56, 3, 1, 1}, {56, 3, 1, 1}}, 50});
    add_f16_convolution(sweep, full, "f16/12_phases", 2, 32, {{{1, 3, 3, 9, 6}, {34, 3, 4, 9, 3}}, 70});
    add_f16_convolution(sweep, full, "f16/16_phases", 8, 256, {{{17, 5, 4, 3, 3}, {33, 3, 4, 9, 3}}, 64});
    add_f16_convolution(sweep, full, "f16/tiny_images", 700, 32, {{{1, 1}, {2, 2}}, 40});
    add_f16_convolution(sweep, full, "f16/8_images", 8, 65, {{{28, 3, 1, 1}, {28, 3, 1, 1}}, 100});
    add_f16_convolution(sweep, full, "f16/21_images", 21, 65, {{{28, 3, 1, 1}, {28, 3, 1, 1}}, 56});
    add_array_op(sweep, quick, "computed/301x37/t400", op::MatMul{}, {between({400, 37}), between({301, 37})});
    add_array_op(sweep, quick, "computed/3x21x40/t13", op::HeadMatMul{}, {between({13, 3, 40}), between({3, 21, 40})});
}

void add_sequences(SweepBuilder& sweep) {
    const Operand q = between({2, 5, 4, 8}), k = between({2, 7, 2, 8}), v = between({2, 7, 2, 6});
    add_array_op(sweep, quick, "causal", op::DenseAttention{0.3f, true}, {q, k, v});
    add_array_op(sweep, quick, "every_option", op::DenseAttention{0.3f, true, 3, 2},
                 {q, k, v, whole({1, 4, 5, 7}, -2, 2, {-INFINITY}), between({4})});
    add_array_op(sweep, quick, "empty_rows", op::DenseAttention{0.3f, true},
                 {between({1, 6, 1, 8}), between({1, 4, 1, 8}), between({1, 4, 1, 8})});
    const Operand key = between({2, 9, 3, 8}, -0.5f, 0.5f), value = between({2, 9, 3, 5});
    const Operand decay = between({2, 9, 3, 8}, 0.5f, 1), state = between({2, 3, 5, 8});
    add_array_op(sweep, small, "gated", op::LinearScan{}, {key, key, value, decay});
    add_array_op(sweep, quick, "bonus", op::LinearScan{}, {key, key, value, decay, state, {}, {}, between({3, 8})});
    add_array_op(sweep, quick, "erasing", op::LinearScan{}, {key, key, value, decay, state, key, key});
}

}  // namespace

void add_array_cases(SweepBuilder& sweep) {
    add_movements(sweep);
    add_orders(sweep);
    add_windowed_products(sweep);
    add_sequences(sweep);
}

}  // namespace skiff::checks
