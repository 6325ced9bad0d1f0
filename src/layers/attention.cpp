#include "layers/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/numeric.h"
#include "formats/cache_rounding.h"

namespace skiff {
namespace {

constexpr int64_t max_rotation_block = 128;
constexpr int64_t max_scaled_positions = 1 << 24;

// A rotation spreads a head's few large channels over all of them, so that a block's one scale suits every element.
// It also pads the head to whole blocks. Dot products do not change, since it is orthonormal.
op::Hadamard rotation_for(Format format, int64_t head_size) {
    const int64_t padded = round_up(head_size, info(format).block_elements);
    return {std::gcd(padded, max_rotation_block), padded};
}

// `plane_for` gives the plane that is to hold these rotated heads.
CachedHeads write_heads(ModelBuilder& model, const Heads& heads, const Paging& paging,
                        const std::function<Value(CachePlane, const Value&)>& plane_for) {
    Graph& graph = model.graph();
    const CacheFormats& formats = model.cache_formats();
    const auto write = [&](CachePlane plane, const Value& rotated, const Value& guides) {
        return graph.apply(op::CacheWrite{},
                           {plane_for(plane, rotated), rotated, model.step(StepInput::slots, paging), guides});
    };
    const Value queries = rotate(graph, heads.queries, formats.keys);
    // A latent is its own value too, and as that it is best rounded to the nearest codes.
    const bool guided = heads.values && takes_guides(formats.keys);
    return {queries, write(CachePlane::keys, rotate(graph, heads.keys, formats.keys), guided ? queries : Value{}),
            heads.values ? write(CachePlane::values, rotate(graph, heads.values, formats.values), {}) : Value{}};
}

}  // namespace

Value rotate(Graph& graph, const Value& heads, Format format) {
    return is_quantized(format) ? graph.apply(rotation_for(format, width_of(heads)), {heads}) : heads;
}

ValueReading reading_of(const TensorType& plane, int64_t value_size) {
    if (!is_quantized(plane.format)) return {value_size};
    const op::Hadamard back = {rotation_for(plane.format, plane.width()).block, value_size};
    return {round_up(value_size, back.block), back};
}

AttentionSettings read_attention_sizes(ModelBuilder& model, int64_t width, std::optional<int64_t> block) {
    const auto head_count = [&](std::string_view key, std::optional<int64_t> fallback) {
        return block ? model.block_size(key, *block, fallback) : model.size(key, fallback);
    };
    AttentionSettings settings;
    settings.heads = head_count("attention.head_count", {});
    settings.key_value_heads = head_count("attention.head_count_kv", settings.heads);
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
    return settings;
}

bool block_slides(ModelBuilder& model, int64_t block, int64_t usual_period) {
    constexpr std::string_view key = "attention.sliding_window_pattern";
    if (model.is_array(key)) return model.block_count(key, block) != 0;
    const int64_t period = model.count(key, usual_period);
    return period == 0 || (block + 1) % period != 0;
}

Value read_query_scales(ModelBuilder& model) {
    const float growth = model.number("attention.temperature_scale", 0);
    if (growth == 0) return {};
    const int64_t run = model.size(model.has("attention.temperature_length") ? "attention.temperature_length"
                                                                             : "rope.scaling.original_context_length");
    const int64_t positions = model.trained_context();
    if (positions > max_scaled_positions)
        model.set_error(fail("{} is {}, above the limit of {} for {}", model.full_key("context_length"), positions,
                             max_scaled_positions, model.full_key("attention.temperature_scale")));
    if (!model.ok()) return {};
    std::vector<float> scales(positions);
    for (int64_t first = 0, runs = 1; first < positions; first += run, runs++)
        std::fill_n(scales.begin() + first, std::min(run, positions - first),
                    1 + growth * std::log(static_cast<float>(runs)));
    model.set_learned_positions();  // the table ends with the trained context
    const Value table = model.constant("query_scales", {positions, 1}, std::move(scales));
    return model.graph().gather(table, model.step(StepInput::positions));
}

Value scale_queries(ModelBuilder& model, const Value& rows, const AttentionSettings& settings) {
    if (!settings.query_scales) return rows;
    return model.graph().map(Expression::operand(0) * Expression::operand(1), {rows, settings.query_scales});
}

std::vector<Value> project_rows(ModelBuilder& model, const std::string& prefix, const Value& x,
                                const AttentionSettings& settings, int64_t query_size) {
    const std::vector<int64_t> widths = {settings.heads * query_size, settings.key_value_heads * settings.key_size,
                                         settings.key_value_heads * settings.value_size};
    // Where the block has neither form, the error names the one that the first block has, if that one attends.
    const bool joined =
        model.has_tensor(prefix + "attn_qkv.weight") ||
        (!model.has_tensor(prefix + "attn_q.weight") && model.has_tensor(block_prefix(0) + "attn_qkv.weight") &&
         !model.has_tensor(block_prefix(0) + "ssm_out.weight"));
    if (joined) return joined_linear(model, prefix + "attn_qkv", x, widths, settings.bias);
    return {linear(model, prefix + "attn_q", x, widths[0], settings.bias),
            linear(model, prefix + "attn_k", x, widths[1], settings.bias),
            linear(model, prefix + "attn_v", x, widths[2], settings.bias)};
}

Heads project_heads(ModelBuilder& model, const std::string& prefix, const Value& x, const AttentionSettings& settings) {
    Graph& graph = model.graph();
    const std::vector<Value> projections = project_rows(model, prefix, x, settings, settings.key_size);
    return {
        graph.view(scale_queries(model, projections[0], settings), {Symbol::tokens, settings.heads, settings.key_size}),
        graph.view(projections[1], {Symbol::tokens, settings.key_value_heads, settings.key_size}),
        graph.view(projections[2], {Symbol::tokens, settings.key_value_heads, settings.value_size})};
}

Value position_heads(ModelBuilder& model, const std::string& norm_name, Value heads,
                     const AttentionSettings& settings) {
    if (settings.head_norm_epsilon) heads = rms_norm(model, norm_name, heads, *settings.head_norm_epsilon);
    return settings.rotary ? settings.rotary->turn(model.graph(), heads) : heads;
}

CachedHeads cache_heads(ModelBuilder& model, const std::string& prefix, const Heads& heads,
                        const AttentionSettings& settings) {
    const Paging paging = {.window = settings.window};
    return write_heads(model, heads, paging, [&](CachePlane plane, const Value& rotated) {
        return model.cache(prefix + (plane == CachePlane::keys ? "keys" : "values"), plane, settings.key_value_heads,
                           width_of(rotated), paging);
    });
}

CachedHeads overwrite_heads(ModelBuilder& model, const CachedHeads& cache, const Heads& heads) {
    return write_heads(model, heads, {}, [&](CachePlane plane, const Value& /*rotated*/) {
        return plane == CachePlane::keys ? cache.keys : cache.values;
    });
}

CachedHeads share_heads(ModelBuilder& model, const CachedHeads& cache, const Value& queries) {
    return {rotate(model.graph(), queries, model.cache_formats().keys), cache.keys, cache.values};
}

Value attend(ModelBuilder& model, const std::string& prefix, const CachedHeads& cache,
             const AttentionSettings& settings) {
    if (!model.ok()) return {};
    Graph& graph = model.graph();
    op::Attention attention = {.scale = settings.scale.value_or(1 / std::sqrt(static_cast<float>(settings.key_size))),
                               .causal = model.causal() && !settings.sees_ahead,
                               .window = settings.window,
                               .soft_cap = settings.soft_cap};
    const ValueReading reading = reading_of((cache.values ? cache.values : cache.keys).type, settings.value_size);
    if (!cache.values) attention.latent_size = reading.width;

    std::vector<Value> inputs = {cache.queries, cache.keys, cache.values, model.step(StepInput::sequences),
                                 model.step(StepInput::page_table, {.window = settings.window})};
    inputs.resize(op::Attention::input_count);
    if (settings.sinks) inputs[op::Attention::sinks] = model.vector(prefix + "attn_sinks.weight", settings.heads);
    const Value result = graph.apply(attention, inputs);
    return reading.back ? graph.apply(*reading.back, {result}) : result;
}

Value project_output(ModelBuilder& model, const std::string& prefix, const Value& heads, int64_t width, Bias bias) {
    if (!model.ok()) return {};
    const Value rows = model.graph().view(heads, {heads.type.shape[0], heads.type.inner_elements()});
    return linear(model, prefix + "attn_output", rows, width, bias);
}

Value self_attention(ModelBuilder& model, const std::string& prefix, const Value& x,
                     const AttentionSettings& settings) {
    const Heads heads = project_heads(model, prefix, x, settings);
    const Value queries = position_heads(model, prefix + "attn_q_norm", heads.queries, settings);
    const Value keys = position_heads(model, prefix + "attn_k_norm", heads.keys, settings);
    const CachedHeads cache = cache_heads(model, prefix, {queries, keys, heads.values}, settings);
    return project_output(model, prefix, attend(model, prefix, cache, settings), width_of(x), settings.bias);
}

}  // namespace skiff
