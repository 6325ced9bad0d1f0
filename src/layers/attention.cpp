#include "layers/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/numeric.h"

namespace skiff {
namespace {

constexpr int64_t max_rotation_block = 128;

// A rotation spreads a head's few large channels over all of them, so that a block's one scale suits every element.
// It also pads the head to whole blocks. Dot products do not change, since it is orthonormal.
op::Hadamard rotation_for(Format format, int64_t head_size) {
    const int64_t padded = round_up(head_size, info(format).block_elements);
    return {std::gcd(padded, max_rotation_block), padded};
}

Value rotate(Graph& graph, const Value& heads, Format format) {
    return is_quantized(format) ? graph.apply(rotation_for(format, width_of(heads)), {heads}) : heads;
}

std::vector<Value> project(ModelBuilder& model, const std::string& prefix, const Value& x,
                           const AttentionSettings& settings) {
    const std::vector<int64_t> widths = {settings.heads * settings.key_size,
                                         settings.key_value_heads * settings.key_size,
                                         settings.key_value_heads * settings.value_size};
    // Where the block has neither form, the error names the one that the first block has.
    const bool joined =
        model.has_tensor(prefix + "attn_qkv.weight") ||
        (!model.has_tensor(prefix + "attn_q.weight") && model.has_tensor(block_prefix(0) + "attn_qkv.weight"));
    if (joined) return joined_linear(model, prefix + "attn_qkv", x, widths, settings.bias);
    return {linear(model, prefix + "attn_q", x, widths[0], settings.bias),
            linear(model, prefix + "attn_k", x, widths[1], settings.bias),
            linear(model, prefix + "attn_v", x, widths[2], settings.bias)};
}

// Queries and keys go the same way.
Value prepare(ModelBuilder& model, const std::string& norm_name, Value heads, const AttentionSettings& settings) {
    if (settings.head_norm_epsilon) heads = rms_norm(model, norm_name, heads, *settings.head_norm_epsilon);
    if (const auto& rotary = settings.rotary)
        heads = model.graph().apply(rotary->rope, {heads, rotary->positions, rotary->frequencies});
    return rotate(model.graph(), heads, model.cache_formats().keys);
}

Value store(ModelBuilder& model, std::string name, CachePlane plane, const Value& heads, int64_t head_count,
            const Paging& paging) {
    const Value cache = model.cache(std::move(name), plane, head_count, width_of(heads), paging);
    return model.graph().apply(op::CacheWrite{}, {cache, heads, model.step(StepInput::slots, paging)});
}

}  // namespace

AttentionSettings read_attention_sizes(ModelBuilder& model, int64_t width) {
    AttentionSettings settings;
    settings.heads = model.size("attention.head_count");
    settings.key_value_heads = model.size("attention.head_count_kv", settings.heads);
    if (settings.heads % settings.key_value_heads != 0)
        model.set_error(fail("{} is {}, which does not divide the {} query heads",
                             model.full_key("attention.head_count_kv"), settings.key_value_heads, settings.heads));
    if (!model.has("attention.key_length") && width % settings.heads != 0)
        model.set_error(fail("{} is {}, which does not divide the embedding length of {}",
                             model.full_key("attention.head_count"), settings.heads, width));
    settings.key_size = model.size("attention.key_length", width / settings.heads);
    settings.value_size = model.size("attention.value_length", settings.key_size);
    if (const int64_t size = std::max(settings.key_size, settings.value_size); size > max_head_size)
        model.set_error(fail("head size {} is above the limit of {}", size, max_head_size));
    if (model.count("attention.causal", 1) == 0)
        model.set_error(fail("{} is false: Skiff runs only causal models", model.full_key("attention.causal")));
    return settings;
}

Value self_attention(ModelBuilder& model, const std::string& prefix, const Value& x,
                     const AttentionSettings& settings) {
    Graph& graph = model.graph();
    const int64_t cached_heads = settings.key_value_heads;
    const Format value_format = model.cache_formats().values;

    const std::vector<Value> projections = project(model, prefix, x, settings);
    Value queries = graph.view(projections[0], {Symbol::tokens, settings.heads, settings.key_size});
    Value keys = graph.view(projections[1], {Symbol::tokens, cached_heads, settings.key_size});
    Value values = graph.view(projections[2], {Symbol::tokens, cached_heads, settings.value_size});

    queries = prepare(model, prefix + "attn_q_norm", queries, settings);
    keys = prepare(model, prefix + "attn_k_norm", keys, settings);
    values = rotate(graph, values, value_format);
    const Paging paging = {.window = settings.window};
    keys = store(model, prefix + "keys", CachePlane::keys, keys, cached_heads, paging);
    values = store(model, prefix + "values", CachePlane::values, values, cached_heads, paging);

    const op::Attention attention = {.scale = 1 / std::sqrt(static_cast<float>(settings.key_size)),
                                     .window = settings.window};
    Value result = graph.apply(attention, {queries, keys, values, model.step(StepInput::sequences),
                                           model.step(StepInput::page_table, paging)});
    if (is_quantized(value_format)) {
        const op::Hadamard back = {rotation_for(value_format, settings.value_size).block, settings.value_size};
        result = graph.apply(back, {result});
    }
    result = graph.view(result, {Symbol::tokens, settings.heads * settings.value_size});
    return linear(model, prefix + "attn_output", result, width_of(x), settings.bias);
}

}  // namespace skiff
