// Products with matrices, and with the matrices and biases of chosen experts.
#include "ggml_rpc/lowering.h"

namespace skiff::ggml_rpc {
namespace {

// [width, rows, heads * group] as [width, heads, rows, group], so that all that meets one head's matrix is tokens.
Tensor by_heads(const Tensor& tensor, int64_t heads) {
    const int64_t group = tensor.sizes[2] / heads;
    Tensor turned = tensor;
    turned.sizes = {tensor.width(), heads, tensor.sizes[1], group};
    turned.strides = {tensor.strides[0], tensor.strides[2] * group, tensor.strides[1], tensor.strides[2]};
    return turned;
}

// The weight has no fourth axis, and neither have the others unless it is a single matrix.
void multiply(SegmentBuilder& builder, const Tensor& weight, const Tensor& x, const Tensor& result) {
    const int64_t width = weight.width(), rows = weight.sizes[1], heads = weight.sizes[2];
    const Dim tokens = builder.tokens(x.rows() / heads);
    if (heads == 1) {
        const Value input = builder.read(x, {tokens, width});
        builder.write(result, builder.graph().matmul(input, builder.read_weight(weight, {rows, width}, Use::matrix)));
        return;
    }
    const Value input = builder.read(by_heads(x, heads), {tokens, heads, width});
    const Value matrices = builder.read_weight(weight, {heads, rows, width}, Use::heads);
    builder.write(by_heads(result, heads), builder.graph().apply(op::HeadMatMul{}, {input, matrices}));
}

Status lower_product(SegmentBuilder& builder, const ClientNode& node) {
    const Tensor &weight = node.source(0), &x = node.source(1);
    if (weight.width() != x.width() || x.sizes[2] % weight.sizes[2] != 0 || x.sizes[3] % weight.sizes[3] != 0)
        return fail("{} does not fit the weight {}", to_string(x), to_string(weight));
    SKIFF_TRY(expect_sizes(node.result, "the result", {weight.sizes[1], x.sizes[1], x.sizes[2], x.sizes[3]}));
    if (weight.sizes[2] * weight.sizes[3] == 1) {
        multiply(builder, weight, x, node.result);
        return {};
    }
    SKIFF_TRY(expect_few_slices(x));
    const int64_t group = x.sizes[3] / weight.sizes[3];
    for (int64_t slice = 0; slice < x.sizes[3]; slice++)
        multiply(builder, weight.part(3, slice / group), x.part(3, slice), node.result.part(3, slice));
    return {};
}

Status lower_expert_product(SegmentBuilder& builder, const ClientNode& node) {
    const Tensor &weight = node.source(0), &x = node.source(1), &ids = node.source(2);
    const int64_t width = weight.width(), rows = weight.sizes[1], experts = weight.sizes[2];
    const int64_t used = ids.width(), count = ids.sizes[1];
    const bool is_shared = x.sizes[1] == 1;
    SKIFF_TRY(expect_sizes(weight, "the weight", {width, rows, experts, 1}));
    SKIFF_TRY(expect_sizes(ids, "the id list", {used, count, 1, 1}));
    SKIFF_TRY(expect_sizes(x, "the input", {width, is_shared ? 1 : used, count, 1}));
    SKIFF_TRY(expect_sizes(node.result, "the result", {rows, used, count, 1}));
    const Dim tokens = builder.tokens(count);
    const std::vector<Value> inputs = {builder.read(x, is_shared ? Shape{tokens, width} : Shape{tokens, used, width}),
                                       builder.read_weight(weight, {experts, rows, width}, Use::experts),
                                       builder.read_integers(ids, {tokens, used}, experts)};
    builder.write(node.result, builder.graph().apply(op::ExpertMatMul{}, inputs));
    return {};
}

// The ids must be checked on the host anyway, so the biases are looked up there.
Status lower_expert_bias(SegmentBuilder& builder, const ClientNode& node) {
    const Tensor &x = node.source(0), &biases = node.source(1), &ids = node.source(2);
    SKIFF_TRY(expect_sizes(ids, "the id list", {ids.width(), ids.sizes[1], 1, 1}));
    SKIFF_TRY(expect_sizes(x, "the input", {biases.width(), ids.width(), ids.sizes[1], 1}));
    SKIFF_TRY(expect_sizes(biases, "the bias", {x.width(), biases.sizes[1], 1, 1}));
    SKIFF_TRY(expect_sizes(node.result, "the result", x.sizes));
    SKIFF_TRY(expect_readable(biases));
    const auto look_up = [biases, ids](std::byte* destination) -> Status {
        SKIFF_ASSIGN(const std::vector<int64_t> experts, read_indices(ids, biases.sizes[1]));
        for (int64_t i = 0; i < std::ssize(experts); i++)
            read_floats(biases.part(1, experts[i]), reinterpret_cast<float*>(destination) + i * biases.width());
        return {};
    };
    const Shape shape = {builder.tokens(ids.sizes[1]), ids.width(), x.width()};
    const Value input = builder.read(x, shape), chosen = builder.feed({Format::f32, shape}, {biases, ids}, look_up);
    builder.write(node.result, builder.graph().add(input, chosen));
    return {};
}

constexpr Lowering product_ops[] = {
    {"MUL_MAT", 2, lower_product},
    {"MUL_MAT_ID", 3, lower_expert_product},
    {"ADD_ID", 3, lower_expert_bias},
};

}  // namespace

std::span<const Lowering> product_lowerings() { return product_ops; }

}  // namespace skiff::ggml_rpc
