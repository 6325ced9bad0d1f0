#include "layers/sparse_attention.h"

#include <cmath>

namespace skiff {
namespace {

StoredRows store(ModelBuilder& model, const std::string& name, const Value& heads, Format format,
                 const Paging& paging) {
    const Value rotated = rotate(model.graph(), heads, format);
    if (!model.ok()) return {};
    const Value cache = model.cache(name, CachePlane::rows, rotated.type.size(1), rotated.type.width(), paging, format);
    return {model.graph().apply(op::CacheWrite{}, {cache, rotated, model.step(StepInput::slots, paging)}), paging};
}

Value page_table_of(ModelBuilder& model, const StoredRows& plane) {
    return plane.rows ? model.step(StepInput::page_table, plane.paging) : Value{};
}

}  // namespace

StoredRows store_keys(ModelBuilder& model, const std::string& name, const Value& keys, const Paging& paging) {
    return store(model, name, keys, model.cache_formats().keys, paging);
}

StoredRows store_values(ModelBuilder& model, const std::string& name, const Value& values) {
    return store(model, name, values, model.cache_formats().values, {});
}

StoredRows store_history(ModelBuilder& model, const std::string& name, const Value& x, int64_t window) {
    return store(model, name, model.graph().view(x, {Symbol::tokens, 1, width_of(x)}), Format::f32, {.window = window});
}

PooledTokens pool_tokens(ModelBuilder& model, const std::string& name, const op::PoolTokens& pooling,
                         const Value& values, const Value& gates, const Value& gate_bias) {
    const int64_t window = pooling.ratio * (pooling.overlap ? 2 : 1);
    const StoredRows value_plane = store_history(model, name + ".values", values, window);
    const StoredRows gate_plane = gates ? store_history(model, name + ".gates", gates, window) : StoredRows{};
    std::vector<Value> outputs =
        model.graph().apply_all(pooling, {value_plane.rows, gate_plane.rows, gate_bias,
                                          model.step(StepInput::sequences), page_table_of(model, value_plane)});
    outputs.resize(2);
    return {outputs[op::PoolTokens::entries], outputs[op::PoolTokens::starts]};
}

IndexerSettings read_indexer(ModelBuilder& model) {
    return {.heads = size_up_to(model, "attention.indexer.head_count", op::Indexer::max_heads),
            .size = size_up_to(model, "attention.indexer.key_length", op::Indexer::max_width),
            .chosen = model.size("attention.indexer.top_k")};
}

Value choose_entries(ModelBuilder& model, const std::string& prefix, const op::Indexer& indexer, const Value& queries,
                     const Value& weights, const Value& keys) {
    // Its keys come from a norm, so they have no use for the range of bf16.
    const Format wanted = model.cache_formats().keys, format = wanted == Format::bf16 ? Format::f16 : wanted;
    const StoredRows plane =
        store(model, prefix + "indexer.keys", keys, format, {.tokens_per_entry = indexer.tokens_per_entry});
    return model.graph().apply(indexer, {rotate(model.graph(), queries, format), weights, plane.rows,
                                         model.step(StepInput::sequences), page_table_of(model, plane)});
}

Value attend_sparsely(ModelBuilder& model, const std::string& prefix, const Value& queries, const SparseKeys& cache,
                      const AttentionSettings& settings) {
    if (!model.ok()) return {};
    Graph& graph = model.graph();
    const TensorType& keys = (cache.keys.rows ? cache.keys : cache.recent).rows.type;
    const ValueReading reading = reading_of(cache.values.rows ? cache.values.rows.type : keys, settings.value_size);
    const op::SparseAttention attention = {
        .scale = settings.scale.value_or(1 / std::sqrt(static_cast<float>(settings.key_size))),
        .value_size = reading.width,
        .tokens_per_entry = cache.keys.paging.tokens_per_entry,
        .run = cache.run,
        .window = cache.recent.paging.window};
    const Value result =
        graph.apply(attention, {rotate(graph, queries, keys.format), cache.keys.rows, cache.values.rows,
                                model.step(StepInput::sequences), page_table_of(model, cache.keys), cache.chosen,
                                cache.recent.rows, page_table_of(model, cache.recent),
                                settings.sinks ? model.vector(prefix + "attn_sinks.weight", settings.heads) : Value{}});
    return reading.back ? graph.apply(*reading.back, {result}) : result;
}

}  // namespace skiff
