// Tensors through the C and C++ interfaces. Python's tests have each op's values.
#include <numeric>
#include <random>
#include <skiff/ops.hpp>

#include "fixtures.h"

namespace skiff::test {
namespace {

std::vector<float> values_of(const Tensor& lazy) {
    static Device device("cpu", 1);
    const Tensor held = device.evaluate(lazy);
    const size_t count = held.info().data_size / sizeof(float);
    return {held.floats(), held.floats() + count};
}

Tensor counting(const Ints& shape) {
    return ops::reshape(ops::arange(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies())), shape);
}

TEST(TensorOps, AConvolutionAndItsGradients) {
    const Tensor x({1, 1, 4}, std::vector{1.0f, 2.0f, 3.0f, 4.0f}), weight({1, 1, 2}, std::vector{10.0f, 1.0f});
    const Tensor y = ops::conv(x, weight, {}, {2}, {1}) * 2;
    EXPECT_THAT(values_of(y), testing::ElementsAre(2, 46, 80));
    const std::vector<Tensor> slopes = gradients(y, {x, weight});
    EXPECT_THAT(values_of(slopes[0]), testing::ElementsAre(2, 20, 2, 20));
    EXPECT_THAT(values_of(slopes[1]), testing::ElementsAre(12, 8));
}

TEST(TensorOps, BorrowedMemoryIsReadAtEachEvaluation) {
    float value = 1;
    skiff_tensor* wrapped = nullptr;
    ASSERT_EQ(skiff_tensor_wrap(SKIFF_TYPE_F32, nullptr, 0, &value, &wrapped), SKIFF_OK);
    const Tensor twice = Tensor(wrapped) * 2;
    EXPECT_THAT(values_of(twice), testing::ElementsAre(2));
    value = 4;
    EXPECT_THAT(values_of(twice), testing::ElementsAre(8));
}

TEST(TensorOps, CallsAreChecked) {
    const Tensor x = counting({2, 3});
    const skiff_tensor* inputs[] = {x.handle(), nullptr};
    skiff_tensor* results[2] = {};
    const auto call = [&](const char* op, size_t count, const std::vector<skiff_attribute>& attributes,
                          size_t made = 1) {
        return skiff_apply(op, inputs, count, attributes.data(), attributes.size(), results, made);
    };
    const double one = 1;
    EXPECT_TRUE(is_refusal(call("fft", 1, {}), "there is no op 'fft'"));
    EXPECT_TRUE(is_refusal(call("add", 2, {}), "input 1 is missing"));
    EXPECT_TRUE(is_refusal(call("exp", 2, {}), "at most 1"));
    EXPECT_TRUE(is_refusal(call("exp", 1, {}, 2), "exp has 1 results, not 2"));
    EXPECT_TRUE(is_refusal(call("exp", 1, {{"base", nullptr, &one, 1}}), "it has no attribute 'base'"));
    EXPECT_TRUE(is_refusal(call("roll", 1, {}), "the attribute shift is missing"));
    EXPECT_TRUE(is_refusal(call("roll", 1, {{"shift", "left"}}), "shift must be numbers"));
    EXPECT_TRUE(is_refusal(call("roll", 1, {{"shift", nullptr, nullptr, 1}}), "is NULL"));
    EXPECT_TRUE(is_refusal(skiff_gradients(x.handle(), inputs, 2, results), "tensors[1] is NULL"));
    EXPECT_TRUE(is_refusal(skiff_tensor_create(SKIFF_TYPE_F32, nullptr, 0, &one, 8, results), "has 4 bytes, not 8"));
    const void* data = nullptr;
    EXPECT_TRUE(is_refusal(skiff_tensor_read(x.handle(), &data), "still to be computed"));
    EXPECT_EQ(results[0], nullptr);
}

// Whatever it is given, an op refuses or gives what can be evaluated. The sanitizers watch its arithmetic meanwhile.
TEST(TensorOps, OddArgumentsAreRefusedOrWork) {
    const std::vector<std::pair<const char*, std::vector<const char*>>> uses = {
        {"sum", {"axes"}},
        {"argmax", {"axis"}},
        {"cumsum", {"axis"}},
        {"sort", {"axis"}},
        {"full", {"shape"}},
        {"reshape", {"shape"}},
        {"permute", {"axes"}},
        {"slice", {"axis", "start", "stop", "step"}},
        {"strided", {"shape", "strides"}},
        {"broadcast", {"shape"}},
        {"concat", {"axis"}},
        {"tile", {"counts"}},
        {"pad", {"before", "after"}},
        {"roll", {"shift"}},
        {"diag", {}},
        {"set_slice", {"start"}},
        {"take", {"axis"}},
        {"take_along", {"axis"}},
        {"scatter_add", {}},
        {"matmul", {}},
        {"linear", {}},
        {"expert_linear", {}},
        {"outer", {}},
        {"solve_triangular", {}},
        {"hadamard", {}},
        {"conv", {"stride", "padding", "groups"}},
        {"conv_transpose", {"stride", "padding", "dilation"}},
        {"unfold", {"window", "padding"}},
        {"fold", {"size", "stride"}},
        {"max_pool", {"window", "padding"}},
        {"resize", {"size"}},
        {"to_windows", {"size"}},
        {"from_windows", {"height", "width"}},
        {"group_norm", {"groups"}},
        {"layer_norm", {}},
        {"attention", {}},
        {"linear_attention", {}},
        {"rope", {"offset"}},
        {"relative_positions", {}},
        {"timestep_embedding", {"size"}},
        {"cross_entropy", {}},
        {"sgd_step", {}}};
    const std::vector<Tensor> tensors = {0.0f,
                                         ops::full({1}),
                                         ops::full({2}),
                                         ops::full({2, 2}),
                                         ops::full({2, 2, 2}),
                                         ops::full({1, 2, 3}),
                                         ops::full({2, 2, 2, 2}),
                                         ops::full({1, 1, 3, 1, 2})};
    const std::vector<double> numbers = {0, 1, 1, 1, 2, 2, 3, -1, -3, 65536, INT32_MAX};
    std::mt19937 random(1);
    int evaluated = 0;
    for (int round = 0; round < 6000; round++) {
        const auto& [op, names] = uses[round % uses.size()];
        std::vector<const skiff_tensor*> inputs(random() % 5, tensors[random() % tensors.size()].handle());
        if (!inputs.empty() && random() % 2) inputs.back() = tensors[random() % tensors.size()].handle();
        std::vector<std::array<double, 3>> values(names.size());
        std::vector<skiff_attribute> attributes;
        for (size_t i = 0; i < names.size(); i++) {
            for (double& value : values[i]) value = numbers[random() % numbers.size()];
            attributes.push_back({names[i], nullptr, values[i].data(), random() % 2 ? 1 : random() % 4});
        }
        skiff_tensor* made = nullptr;
        const skiff_status status =
            skiff_apply(op, inputs.data(), inputs.size(), attributes.data(), attributes.size(), &made, 1);
        ASSERT_THAT(status, testing::AnyOf(SKIFF_OK, SKIFF_ERROR_ARGUMENT)) << op;
        const Tensor result(made);
        const auto is_large = [](const auto& drawn) { return std::ranges::max(drawn) > 3; };
        if (!made || std::ranges::any_of(values, is_large)) continue;
        EXPECT_NO_THROW(values_of(ops::cast(result, "f32"))) << op;
        evaluated++;
    }
    EXPECT_GT(evaluated, 100);
}

}  // namespace
}  // namespace skiff::test
