// The ops on tensors, which docs/ops.md describes.
#pragma once

#include <array>

#include "skiff.hpp"

namespace skiff {
inline namespace v1 {

using Ints = std::vector<int64_t>;

// One without a value is left out.
class Attribute {
public:
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
    Attribute(const char* name, Number number) : name_(name), numbers_(std::vector{static_cast<double>(number)}) {}
    Attribute(const char* name, const Ints& numbers)
        : name_(name), numbers_(std::in_place, numbers.begin(), numbers.end()) {}
    Attribute(const char* name, const std::string& word) : name_(name), word_(word) {}
    template <class T>
    Attribute(const char* name, const std::optional<T>& value) : name_(name) {
        if (value) *this = Attribute(name, *value);
    }

    void add_to(std::vector<skiff_attribute>& list) const {
        if (word_) list.push_back({name_, detail::c_string(word_), nullptr, 0});
        if (numbers_) list.push_back({name_, nullptr, numbers_->data(), numbers_->size()});
    }

private:
    const char* name_;
    std::optional<std::vector<double>> numbers_;
    OptionalText word_;
};

template <size_t RESULTS>
std::array<Tensor, RESULTS> apply_op(const char* op, const std::vector<Tensor>& inputs,
                                     std::initializer_list<Attribute> attributes = {}) {
    std::vector<skiff_attribute> list;
    for (const Attribute& attribute : attributes) attribute.add_to(list);
    std::array<skiff_tensor*, RESULTS> handles = {};
    detail::check(skiff_apply(op, detail::handles_of(inputs).data(), inputs.size(), list.data(), list.size(),
                              handles.data(), RESULTS));
    std::array<Tensor, RESULTS> results;
    for (size_t i = 0; i < RESULTS; i++) results[i] = Tensor(handles[i]);
    return results;
}

namespace ops {

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SKIFF_UNARY(name) \
    inline Tensor name(const Tensor& x) { return apply_op<1>(#name, {x})[0]; }
#define SKIFF_BINARY(name) \
    inline Tensor name(const Tensor& a, const Tensor& b) { return apply_op<1>(#name, {a, b})[0]; }
// NOLINTEND(bugprone-macro-parentheses)

// ---- Elementwise

SKIFF_UNARY(abs)
SKIFF_UNARY(sign)
SKIFF_UNARY(negative)
SKIFF_UNARY(square)
SKIFF_UNARY(sqrt)
SKIFF_UNARY(exp)
SKIFF_UNARY(expm1)
SKIFF_UNARY(log)
SKIFF_UNARY(sin)
SKIFF_UNARY(cos)
SKIFF_UNARY(tanh)
SKIFF_UNARY(floor)
SKIFF_UNARY(ceil)
SKIFF_UNARY(round)
SKIFF_UNARY(trunc)
SKIFF_UNARY(detach)
SKIFF_UNARY(sigmoid)
SKIFF_UNARY(softplus)
SKIFF_UNARY(relu)
SKIFF_UNARY(elu)
SKIFF_UNARY(hard_sigmoid)
SKIFF_UNARY(hard_swish)
SKIFF_UNARY(silu)
SKIFF_UNARY(gelu)
SKIFF_UNARY(gelu_tanh)
SKIFF_UNARY(gelu_quick)
SKIFF_BINARY(add)
SKIFF_BINARY(subtract)
SKIFF_BINARY(multiply)
SKIFF_BINARY(divide)
SKIFF_BINARY(minimum)
SKIFF_BINARY(maximum)
SKIFF_BINARY(less)
SKIFF_BINARY(less_equal)
SKIFF_BINARY(equal)
inline Tensor clamp(const Tensor& x, std::optional<double> low = {}, std::optional<double> high = {}) {
    return apply_op<1>("clamp", {x}, {{"low", low}, {"high", high}})[0];
}
inline Tensor leaky_relu(const Tensor& x, double slope = 0.01) {
    return apply_op<1>("leaky_relu", {x}, {{"slope", slope}})[0];
}
inline Tensor xielu(const Tensor& x, double alpha_p, double alpha_n, double beta = 0.5, double epsilon = -1e-6) {
    return apply_op<1>("xielu", {x},
                       {{"alpha_p", alpha_p}, {"alpha_n", alpha_n}, {"beta", beta}, {"epsilon", epsilon}})[0];
}
inline Tensor where(const Tensor& condition, const Tensor& a, const Tensor& otherwise) {
    return apply_op<1>("where", {condition, a, otherwise})[0];
}

// ---- Reductions and orders

inline Tensor sum(const Tensor& x, const std::optional<Ints>& axes = std::nullopt, bool keep_axes = false) {
    return apply_op<1>("sum", {x}, {{"axes", axes}, {"keep_axes", keep_axes}})[0];
}
inline Tensor mean(const Tensor& x, const std::optional<Ints>& axes = std::nullopt, bool keep_axes = false) {
    return apply_op<1>("mean", {x}, {{"axes", axes}, {"keep_axes", keep_axes}})[0];
}
inline Tensor max(const Tensor& x, const std::optional<Ints>& axes = std::nullopt, bool keep_axes = false) {
    return apply_op<1>("max", {x}, {{"axes", axes}, {"keep_axes", keep_axes}})[0];
}
inline Tensor min(const Tensor& x, const std::optional<Ints>& axes = std::nullopt, bool keep_axes = false) {
    return apply_op<1>("min", {x}, {{"axes", axes}, {"keep_axes", keep_axes}})[0];
}
inline Tensor argmax(const Tensor& x, int64_t axis = -1, bool keep_axes = false) {
    return apply_op<1>("argmax", {x}, {{"axis", axis}, {"keep_axes", keep_axes}})[0];
}
inline Tensor cumsum(const Tensor& x, int64_t axis = -1) { return apply_op<1>("cumsum", {x}, {{"axis", axis}})[0]; }
inline Tensor argsort(const Tensor& x, int64_t axis = -1, bool descending = false) {
    return apply_op<1>("argsort", {x}, {{"axis", axis}, {"descending", descending}})[0];
}
inline Tensor sort(const Tensor& x, int64_t axis = -1, bool descending = false) {
    return apply_op<1>("sort", {x}, {{"axis", axis}, {"descending", descending}})[0];
}
inline std::array<Tensor, 2> top_k(const Tensor& x, int64_t k) { return apply_op<2>("top_k", {x}, {{"k", k}}); }

// ---- Shapes

SKIFF_UNARY(diag)
inline Tensor arange(int64_t count, double start = 0, double step = 1) {
    return apply_op<1>("arange", {}, {{"count", count}, {"start", start}, {"step", step}})[0];
}
inline Tensor full(const Ints& shape, double value = 0) {
    return apply_op<1>("full", {}, {{"shape", shape}, {"value", value}})[0];
}
inline Tensor reshape(const Tensor& x, const Ints& shape) { return apply_op<1>("reshape", {x}, {{"shape", shape}})[0]; }
inline Tensor permute(const Tensor& x, const Ints& axes) { return apply_op<1>("permute", {x}, {{"axes", axes}})[0]; }
inline Tensor slice(const Tensor& x, int64_t axis, int64_t start, std::optional<int64_t> stop = {}, int64_t step = 1) {
    return apply_op<1>("slice", {x}, {{"axis", axis}, {"start", start}, {"stop", stop}, {"step", step}})[0];
}
inline Tensor strided(const Tensor& x, const Ints& shape, const Ints& strides, int64_t offset = 0) {
    return apply_op<1>("strided", {x}, {{"shape", shape}, {"strides", strides}, {"offset", offset}})[0];
}
inline Tensor broadcast(const Tensor& x, const Ints& shape) {
    return apply_op<1>("broadcast", {x}, {{"shape", shape}})[0];
}
inline Tensor concat(const std::vector<Tensor>& parts, int64_t axis = 0) {
    return apply_op<1>("concat", parts, {{"axis", axis}})[0];
}
inline Tensor tile(const Tensor& x, const Ints& counts) { return apply_op<1>("tile", {x}, {{"counts", counts}})[0]; }
inline Tensor pad(const Tensor& x, const Ints& before, const Ints& after, const std::string& mode = "zeros") {
    return apply_op<1>("pad", {x}, {{"before", before}, {"after", after}, {"mode", mode}})[0];
}
inline Tensor roll(const Tensor& x, int64_t shift, int64_t axis = -1) {
    return apply_op<1>("roll", {x}, {{"shift", shift}, {"axis", axis}})[0];
}
inline Tensor flip(const Tensor& x, int64_t axis = -1) { return apply_op<1>("flip", {x}, {{"axis", axis}})[0]; }
inline Tensor tril(const Tensor& x, int64_t diagonal = 0, double fill = 0) {
    return apply_op<1>("tril", {x}, {{"diagonal", diagonal}, {"fill", fill}})[0];
}
inline Tensor triu(const Tensor& x, int64_t diagonal = 0, double fill = 0) {
    return apply_op<1>("triu", {x}, {{"diagonal", diagonal}, {"fill", fill}})[0];
}
inline Tensor set_slice(const Tensor& x, const Tensor& part, const Ints& start) {
    return apply_op<1>("set_slice", {x, part}, {{"start", start}})[0];
}

// ---- Indices and types

inline Tensor take(const Tensor& x, const Tensor& indices, int64_t axis = 0) {
    return apply_op<1>("take", {x, indices}, {{"axis", axis}})[0];
}
inline Tensor take_along(const Tensor& x, const Tensor& indices, int64_t axis = -1) {
    return apply_op<1>("take_along", {x, indices}, {{"axis", axis}})[0];
}
inline Tensor scatter_add(const Tensor& x, const Tensor& indices, const Tensor& terms, int64_t axis = 0) {
    return apply_op<1>("scatter_add", {x, indices, terms}, {{"axis", axis}})[0];
}
inline Tensor set_rows(const Tensor& x, const Tensor& indices, const Tensor& rows) {
    return apply_op<1>("set_rows", {x, indices, rows})[0];
}
inline Tensor cast(const Tensor& x, const std::string& type) { return apply_op<1>("cast", {x}, {{"type", type}})[0]; }

// ---- Linear algebra

SKIFF_BINARY(matmul)
SKIFF_BINARY(outer)
SKIFF_UNARY(hadamard)
inline Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}) {
    return apply_op<1>("linear", {x, weight, bias})[0];
}
inline Tensor expert_linear(const Tensor& x, const Tensor& weight, const Tensor& ids, const Tensor& bias = {}) {
    return apply_op<1>("expert_linear", {x, weight, ids, bias})[0];
}
inline Tensor solve_triangular(const Tensor& a, const Tensor& b, bool upper = false) {
    return apply_op<1>("solve_triangular", {a, b}, {{"upper", upper}})[0];
}

// ---- Signals and images

inline Tensor conv(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const Ints& stride = {1},
                   const Ints& padding = {0}, const Ints& dilation = {1}, int64_t groups = 1) {
    return apply_op<1>("conv", {x, weight, bias},
                       {{"stride", stride}, {"padding", padding}, {"dilation", dilation}, {"groups", groups}})[0];
}
inline Tensor conv_transpose(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const Ints& stride = {1},
                             const Ints& padding = {0}, const Ints& dilation = {1}, int64_t groups = 1,
                             const Ints& output_padding = {0}) {
    return apply_op<1>("conv_transpose", {x, weight, bias},
                       {{"stride", stride},
                        {"padding", padding},
                        {"dilation", dilation},
                        {"groups", groups},
                        {"output_padding", output_padding}})[0];
}
inline Tensor unfold(const Tensor& x, const Ints& window, const Ints& stride = {1}, const Ints& padding = {0},
                     const Ints& dilation = {1}) {
    return apply_op<1>("unfold", {x},
                       {{"window", window}, {"stride", stride}, {"padding", padding}, {"dilation", dilation}})[0];
}
inline Tensor fold(const Tensor& patches, const Ints& size, const Ints& stride = {1}, const Ints& padding = {0},
                   const Ints& dilation = {1}) {
    return apply_op<1>("fold", {patches},
                       {{"size", size}, {"stride", stride}, {"padding", padding}, {"dilation", dilation}})[0];
}
inline Tensor max_pool(const Tensor& x, const Ints& window, const std::optional<Ints>& stride = {},
                       const Ints& padding = {0}, const Ints& dilation = {1}) {
    return apply_op<1>("max_pool", {x},
                       {{"window", window}, {"stride", stride}, {"padding", padding}, {"dilation", dilation}})[0];
}
inline Tensor average_pool(const Tensor& x, const Ints& window, const std::optional<Ints>& stride = {},
                           const Ints& padding = {0}, const Ints& dilation = {1}) {
    return apply_op<1>("average_pool", {x},
                       {{"window", window}, {"stride", stride}, {"padding", padding}, {"dilation", dilation}})[0];
}
inline Tensor resize(const Tensor& x, const Ints& size, const std::string& mode = "nearest", bool align_corners = false,
                     bool antialias = false) {
    return apply_op<1>("resize", {x},
                       {{"size", size}, {"mode", mode}, {"align_corners", align_corners}, {"antialias", antialias}})[0];
}
inline Tensor to_windows(const Tensor& x, int64_t size) { return apply_op<1>("to_windows", {x}, {{"size", size}})[0]; }
inline Tensor from_windows(const Tensor& x, int64_t height, int64_t width) {
    return apply_op<1>("from_windows", {x}, {{"height", height}, {"width", width}})[0];
}

// ---- Networks

inline Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {}, double epsilon = 1e-5) {
    return apply_op<1>("layer_norm", {x, weight, bias}, {{"epsilon", epsilon}})[0];
}
inline Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double epsilon = 1e-5) {
    return apply_op<1>("rms_norm", {x, weight}, {{"epsilon", epsilon}})[0];
}
inline Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                         double epsilon = 1e-5) {
    return apply_op<1>("group_norm", {x, weight, bias}, {{"groups", groups}, {"epsilon", epsilon}})[0];
}
inline Tensor l2_norm(const Tensor& x, double epsilon = 1e-12) {
    return apply_op<1>("l2_norm", {x}, {{"epsilon", epsilon}})[0];
}
inline Tensor softmax(const Tensor& x, int64_t axis = -1) { return apply_op<1>("softmax", {x}, {{"axis", axis}})[0]; }
inline Tensor log_softmax(const Tensor& x, int64_t axis = -1) {
    return apply_op<1>("log_softmax", {x}, {{"axis", axis}})[0];
}
inline Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& bias = {},
                        const Tensor& sinks = {}, bool causal = false, std::optional<double> scale = {},
                        int64_t window = 0, double soft_cap = 0) {
    return apply_op<1>("attention", {queries, keys, values, bias, sinks},
                       {{"causal", causal}, {"scale", scale}, {"window", window}, {"soft_cap", soft_cap}})[0];
}
inline std::array<Tensor, 2> linear_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                              const Tensor& decays, const Tensor& state = {}, const Tensor& erase = {},
                                              const Tensor& write = {}, const Tensor& bonus = {}) {
    return apply_op<2>("linear_attention", {queries, keys, values, decays, state, erase, write, bonus});
}
inline Tensor rope(const Tensor& x, const Tensor& positions, const Tensor& frequencies, bool split_halves = false,
                   int64_t offset = 0, double magnitude = 1) {
    return apply_op<1>("rope", {x, positions, frequencies},
                       {{"split_halves", split_halves}, {"offset", offset}, {"magnitude", magnitude}})[0];
}
inline Tensor relative_positions(const Tensor& table) { return apply_op<1>("relative_positions", {table})[0]; }
inline Tensor timestep_embedding(const Tensor& times, int64_t size, double max_period = 10000) {
    return apply_op<1>("timestep_embedding", {times}, {{"size", size}, {"max_period", max_period}})[0];
}

inline Tensor custom(const std::string& source, const std::vector<Tensor>& inputs, const Ints& shape,
                     std::optional<int64_t> groups = {}, int64_t group_size = 128) {
    return apply_op<1>("custom", inputs,
                       {{"source", source}, {"shape", shape}, {"groups", groups}, {"group_size", group_size}})[0];
}

// ---- Training

inline Tensor cross_entropy(const Tensor& logits, const Tensor& labels) {
    return apply_op<1>("cross_entropy", {logits, labels})[0];
}
inline std::array<Tensor, 3> adamw_step(const Tensor& parameter, const Tensor& gradient, const Tensor& mean,
                                        const Tensor& square, const Tensor& learning_rate, const Tensor& step,
                                        double beta1 = 0.9, double beta2 = 0.999, double epsilon = 1e-8,
                                        double weight_decay = 0) {
    return apply_op<3>("adamw_step", {parameter, gradient, mean, square, learning_rate, step},
                       {{"beta1", beta1}, {"beta2", beta2}, {"epsilon", epsilon}, {"weight_decay", weight_decay}});
}
inline std::array<Tensor, 2> sgd_step(const Tensor& parameter, const Tensor& gradient, const Tensor& learning_rate,
                                      const Tensor& velocity = {}, double momentum = 0, double weight_decay = 0) {
    return apply_op<2>("sgd_step", {parameter, gradient, learning_rate, velocity},
                       {{"momentum", momentum}, {"weight_decay", weight_decay}});
}

#undef SKIFF_UNARY
#undef SKIFF_BINARY

}  // namespace ops

inline Tensor operator-(const Tensor& x) { return ops::negative(x); }
inline Tensor operator+(const Tensor& a, const Tensor& b) { return ops::add(a, b); }
inline Tensor operator-(const Tensor& a, const Tensor& b) { return ops::subtract(a, b); }
inline Tensor operator*(const Tensor& a, const Tensor& b) { return ops::multiply(a, b); }
inline Tensor operator/(const Tensor& a, const Tensor& b) { return ops::divide(a, b); }

}  // namespace v1
}  // namespace skiff
