// Attention, and the rope and the softmax around it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ggml_rpc/lowering.h"
#include "graph/operands.h"
#include "graph/rope_table.h"

namespace skiff::ggml_rpc {
namespace {

// ALiBi: a geometric series over a power of two of heads, and for the rest the terms halfway between.
SharedBytes head_slopes(int64_t heads, float max_bias) {
    const auto whole = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
    std::vector<float> slopes(heads);
    for (int64_t head = 0; head < heads; head++)
        slopes[head] = std::exp2(-max_bias * (head < whole ? head + 1.0 : head - whole + 0.5) / whole);
    return SharedBytes::adopt(std::move(slopes));
}

// One sequence's keys or values. Those of a type that no cache has become f16.
Image as_pages(const Device& device, const Tensor& plane, int64_t pages, Use use) {
    TensorType type = {is_cache_format(plane.format) ? plane.format : Format::f16,
                       {pages, plane.sizes[2], page_tokens, plane.width()}};
    type.layout = device.layout_for(type, use);
    return {Image::pages, plane, type};
}

Status check_attention(const ClientNode& node) {
    const Tensor &q = node.source(0), &k = node.source(1), &v = node.source(2);
    const int64_t tokens = q.sizes[1], heads = q.sizes[2], sequences = q.sizes[3], length = k.sizes[1];
    SKIFF_TRY(expect_few_slices(q));
    SKIFF_TRY(expect_sizes(k, "the key tensor", {q.width(), length, k.sizes[2], sequences}));
    SKIFF_TRY(expect_sizes(v, "the value tensor", {v.width(), length, k.sizes[2], sequences}));
    SKIFF_TRY(expect_sizes(node.result, "the result", {v.width(), heads, tokens, sequences}));
    for (const Tensor& plane : {k, v}) {
        if (!can_decode(plane.format)) return fail("{} does not hold real numbers", to_string(plane));
        if (plane.width() > max_head_size)
            return fail("head size {} is above the limit of {}", plane.width(), max_head_size);
    }
    if (length > INT32_MAX / 2) return fail("{} keys are too many", length);
    if (node.sources[4]) SKIFF_TRY(expect_sizes(node.source(4), "the sink list", {heads, 1, 1, 1}));
    if (!node.sources[3]) return node.real_parameter(1) > 0 ? fail("ALiBi needs a mask") : Status();
    const Tensor& mask = node.source(3);
    if (mask.format != Format::f16 || mask.width() < length || mask.sizes[1] < tokens ||
        (mask.sizes[2] != 1 && mask.sizes[2] != heads) || sequences % mask.sizes[3] != 0)
        return fail("the mask {} does not fit the queries {} and {} keys", to_string(mask), to_string(q), length);
    return {};
}

// ggml's caches are in no order, and the mask alone says what a query sees.
Status lower_attention(SegmentBuilder& builder, const ClientNode& node) {
    using op::Attention;
    SKIFF_TRY(check_attention(node));
    const Tensor& q = node.source(0);
    const int64_t count = q.sizes[1], heads = q.sizes[2], length = node.source(1).sizes[1];
    const auto pages = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(length, page_tokens))));
    const Dim tokens = builder.tokens(count);

    std::vector<Value> inputs(Attention::input_count);
    const op::SequenceSpan span = {0, static_cast<int32_t>(count), static_cast<int32_t>(length), 0};
    inputs[Attention::sequences] =
        builder.constant({Format::i32, {Symbol::sequences, 4}}, SharedBytes::adopt(std::vector{span}));
    std::vector<int32_t> table(pages);
    std::iota(table.begin(), table.begin() + ceil_div(length, page_tokens), 0);
    inputs[Attention::page_table] =
        builder.constant({Format::i32, {builder.pages(pages)}}, SharedBytes::adopt(std::move(table)));
    if (const float max_bias = node.real_parameter(1); max_bias > 0)
        inputs[Attention::slopes] = builder.constant(floats({heads}), head_slopes(heads, max_bias));
    if (node.sources[4]) inputs[Attention::sinks] = builder.read(node.source(4), {heads});

    const Attention attention = {.scale = node.real_parameter(0), .causal = false, .soft_cap = node.real_parameter(2)};
    for (int64_t sequence = 0; sequence < q.sizes[3]; sequence++) {
        Image keys = as_pages(builder.device(), node.source(1).part(3, sequence), pages, Use::keys);
        Image values = as_pages(builder.device(), node.source(2).part(3, sequence), pages, Use::values);
        // As in needs_plain_caches().
        for (const TensorType& type : {keys.type, values.type})
            if (is_quantized(type.format) && type.layout == Layout::plain)
                keys.type.layout = values.type.layout = Layout::plain;
        inputs[Attention::queries] =
            builder.read(q.part(3, sequence).permuted({0, 2, 1, 3}), {tokens, heads, q.width()});
        inputs[Attention::keys] = builder.read_image(keys, keys.type.shape);
        inputs[Attention::values] = builder.read_image(values, values.type.shape);
        if (const std::optional<Tensor>& masks = node.sources[3]) {
            const Tensor mask = masks->part(3, sequence % masks->sizes[3]).part(1, 0, count).part(0, 0, length);
            const int64_t mask_heads = mask.sizes[2], width = pages * page_tokens;
            const TensorType room = floats({builder.bounds().tokens, mask_heads, width});
            inputs[Attention::bias] =
                builder.read_image({Image::mask, mask.permuted({0, 2, 1, 3}), room}, {tokens, mask_heads, width});
        }
        builder.write(node.result.part(3, sequence), builder.graph().apply(attention, inputs));
    }
    return {};
}

Result<RopeSettings> rope_settings(const ClientNode& node) {
    using Mode = RopeSettings::Mode;
    constexpr std::pair<int, Mode> modes[] = {{0, Mode::adjacent},
                                              {2, Mode::halves},
                                              {8, Mode::sections},
                                              {24, Mode::vision},
                                              {40, Mode::interleaved_sections}};
    const Parameters& numbers = node.parameters;
    const auto* mode = std::ranges::find(modes, numbers[2], &std::pair<int, Mode>::first);
    if (mode == std::end(modes)) return fail("rope mode {} is unknown", numbers[2]);
    return RopeSettings{.mode = mode->second,
                        .dims = numbers[1],
                        .offset = numbers[15],
                        .base = node.real_parameter(5),
                        .scale = node.real_parameter(6),
                        .magnitude = node.real_parameter(8),
                        .yarn = {node.real_parameter(7), numbers[4], node.real_parameter(9), node.real_parameter(10)},
                        .sections = {numbers[11], numbers[12], numbers[13], numbers[14]},
                        .inverse = node.op == "ROPE_BACK"};
}

// The factors are a tensor, which may change between launches.
Result<Value> read_frequencies(SegmentBuilder& builder, const RopeTable& table, const std::optional<Tensor>& divisors) {
    if (!divisors) return builder.constant(table.type, SharedBytes::adopt(table.frequencies));
    const int64_t pairs = table.type.size(0), axes = table.type.width();
    if (divisors->format != Format::f32 || divisors->width() < pairs || divisors->rows() != 1)
        return fail("{} is not a factor for each of {} pairs", to_string(*divisors), pairs);
    const Tensor factors = divisors->part(0, 0, pairs);
    return builder.feed(table.type, {factors}, [factors, axes, plain = table.frequencies](std::byte* destination) {
        std::vector<float> values(factors.width());
        read_floats(factors, values.data());
        auto* frequencies = reinterpret_cast<float*>(destination);
        for (int64_t i = 0; i < std::ssize(plain); i++) frequencies[i] = plain[i] / values[i / axes];
        return Status();
    });
}

Status lower_rope(SegmentBuilder& builder, const ClientNode& node) {
    const Tensor& x = node.source(0);
    SKIFF_TRY(expect_few_slices(x));
    SKIFF_TRY(expect_sizes(node.result, "the result", x.sizes));
    SKIFF_ASSIGN(const RopeSettings settings, rope_settings(node));
    SKIFF_ASSIGN(const RopeTable table, make_rope_table(settings));
    const int64_t count = x.sizes[2], axes = table.type.width();

    // ggml lists all positions of one axis, and then those of the next.
    Tensor by_token = node.source(1);
    SKIFF_TRY(expect_sizes(by_token, "the position list", {count * axes, 1, 1, 1}));
    by_token.sizes = {axes, count, 1, 1};
    by_token.strides = {count * by_token.strides[0], by_token.strides[0], 0, 0};
    const Dim tokens = builder.tokens(count);
    const Value positions = builder.read_integers(by_token, {tokens, axes}, std::nullopt);
    SKIFF_ASSIGN(const Value frequencies, read_frequencies(builder, table, node.sources[2]));
    for (int64_t slice = 0; slice < x.sizes[3]; slice++) {
        const Value heads = builder.read(x.part(3, slice), {tokens, x.sizes[1], x.width()});
        builder.write(node.result.part(3, slice), builder.graph().apply(table.rope, {heads, positions, frequencies}));
    }
    return {};
}

// No op gives a row's maximum, so the row is folded in halves, which may overlap.
Value row_maximum(Graph& graph, Value x, int64_t width) {
    for (int64_t half = 0; width > 1; width = half) {
        half = ceil_div(width, 2);
        x = graph.map(max(Expression::operand(0), Expression::operand(1)),
                      {graph.slice(x, -1, 0, half), graph.slice(x, -1, width - half, half)});
    }
    return x;
}

Status lower_softmax(SegmentBuilder& builder, const ClientNode& node) {
    const Tensor& x = node.source(0);
    const int64_t heads = x.sizes[2];
    SKIFF_TRY(expect_sizes(node.result, "the result", x.sizes));
    Graph& graph = builder.graph();
    const Expression a = Expression::operand(0), b = Expression::operand(1), c = Expression::operand(2);
    Value scores = graph.map(a * node.real_parameter(0), {builder.read(x)});
    if (const std::optional<Tensor>& mask = node.sources[1]) {
        if (mask->width() != x.width() || mask->sizes[1] < x.sizes[1])
            return fail("the mask {} does not fit {}", to_string(*mask), to_string(x));
        const Value bias = builder.read_repeated(mask->part(1, 0, x.sizes[1]), x);
        if (const float max_bias = node.real_parameter(1); max_bias > 0) {
            const TensorType type = floats(builder.shape_within({1, 1, heads, 1}, x));
            scores = graph.map(a + b * c, {scores, bias, builder.constant(type, head_slopes(heads, max_bias))});
        } else {
            scores = graph.add(scores, bias);
        }
    }
    Value top = row_maximum(graph, scores, x.width()), sinks;
    if (node.sources[2]) {
        SKIFF_TRY(expect_sizes(node.source(2), "the sink list", {heads, 1, 1, 1}));
        if (is_quantized(node.source(2).format)) return fail("sinks cannot be {}", to_string(node.source(2)));
        sinks = builder.read_repeated(node.source(2).permuted({1, 2, 0, 3}), x);
        top = graph.map(max(a, b), {top, sinks});
    }
    const Value weights = graph.map(exp(a - b), {scores, top});
    Value total = graph.apply(op::Sum{}, {weights});
    if (sinks) total = graph.map(a + exp(b - c), {total, sinks, top});
    builder.write(node.result, graph.map(a / b, {weights, total}));
    return {};
}

constexpr Lowering attention_ops[] = {
    {"FLASH_ATTN_EXT", 3, lower_attention},
    {"ROPE", 2, lower_rope},
    {"ROPE_BACK", 2, lower_rope},
    {"SOFT_MAX", 1, lower_softmax},
};

}  // namespace

std::span<const Lowering> attention_lowerings() { return attention_ops; }

}  // namespace skiff::ggml_rpc
