// DeepSeek-V4. Every block attends to a short window. Most also attend to compressed entries: to all of them where
// they are few, and otherwise to those that an indexer chooses. One vector is both key and value, for all heads.
#include <cmath>

#include "layers/experts.h"
#include "layers/hyper_connections.h"
#include "layers/prediction_head.h"
#include "layers/sparse_attention.h"
#include "models/families.h"

namespace skiff {
namespace {

// The value has the rope too, so the result is turned back by the query's position.
struct Ropes {
    Rotary forward, back;
};

struct Settings {
    AttentionSettings attention;
    float epsilon = 0;
    Ropes windowed, compressed;  // for blocks without and with entries
};

Ropes make_ropes(ModelBuilder& model, RopeSettings rope, int64_t head_size) {
    rope.offset = head_size - rope.dims;
    const Rotary forward = make_rotary(model, rope);
    rope.inverse = true;
    return {forward, make_rotary(model, rope)};
}

Settings read_settings(ModelBuilder& model, int64_t width) {
    Settings settings = {read_attention_sizes(model, width), model.number("attention.layer_norm_rms_epsilon")};
    AttentionSettings& attention = settings.attention;
    attention.value_size = attention.key_size;
    attention.window = model.size("attention.sliding_window");
    attention.sinks = true;

    RopeSettings rope = read_rope_settings(model, RopeSettings::Mode::adjacent, attention.key_size);
    settings.windowed = make_ropes(model, {.dims = rope.dims, .base = rope.base}, attention.key_size);
    rope.base = model.number("attention.compress_rope_freq_base");
    // YaRN changes only the frequencies here.
    rope.magnitude = rope.yarn.mix != 0 ? 1 / (1 - 0.1f * std::log(rope.scale)) : 1;
    settings.compressed = make_ropes(model, rope, attention.key_size);
    return settings;
}

// The indexer's heads are shorter, and also have the rope at their end.
Value turn_end(Graph& graph, const Settings& settings, const Value& heads, const Value& positions = {}) {
    Rotary rotary = settings.compressed.forward;
    rotary.rope.offset += width_of(heads) - settings.attention.key_size;
    return rotary.turn(graph, heads, positions);
}

Value compress(ModelBuilder& model, const std::string& name, const Value& x, const op::PoolTokens& pooling,
               int64_t size, const Settings& settings) {
    const int64_t width = pooling.overlap ? 2 * size : size;
    const Value values = linear(model, name + "_kv", x, width), gates = linear(model, name + "_gate", x, width);
    const auto [entries, starts] =
        pool_tokens(model, name, pooling, values, gates, model.floats(name + "_ape.weight", {pooling.ratio, width}));
    return turn_end(model.graph(), settings, rms_norm(model, name + "_norm", entries, settings.epsilon), starts);
}

Value choose(ModelBuilder& model, const std::string& prefix, const Value& x, const Value& query_source,
             const op::PoolTokens& pooling, const Settings& settings) {
    Graph& graph = model.graph();
    const auto [heads, size, chosen] = read_indexer(model);
    const Value rows = linear(model, prefix + "indexer.attn_q_b", query_source, heads * size);
    const Value queries = turn_end(graph, settings, graph.view(rows, {Symbol::tokens, heads, size}));
    const Value keys = compress(model, prefix + "indexer_compressor", x, pooling, size, settings);
    return choose_entries(model, prefix, {chosen, pooling.ratio}, queries,
                          linear(model, prefix + "indexer.proj", x, heads), keys);
}

// Each group of heads has a projection of its own, before the one that they share.
Value project_groups(ModelBuilder& model, const std::string& prefix, const Value& heads, int64_t width) {
    const int64_t groups = model.size("attention.output_group_count"), rank = model.size("attention.output_lora_rank");
    if (model.ok() && heads.type.size(1) % groups != 0)
        model.set_error(fail("{} is {}, which does not divide the {} heads",
                             model.full_key("attention.output_group_count"), groups, heads.type.size(1)));
    if (!model.ok()) return {};
    Graph& graph = model.graph();
    const std::string name = prefix + "attn_output_a.weight";
    const int64_t columns = heads.type.inner_elements() / groups;
    const std::optional<SourceTensor> stored = model.take(name, {groups * rank, columns});
    if (!stored) return {};
    const Value weight =
        model.note_rows(model.input(name, {stored->format, {groups, rank, columns}}, stored->load), name);
    const Value reduced = graph.apply(op::HeadMatMul{}, {graph.view(heads, {Symbol::tokens, groups, columns}), weight});
    return linear(model, prefix + "attn_output_b", graph.view(reduced, {Symbol::tokens, groups * rank}), width);
}

Value compressed_attention(ModelBuilder& model, int64_t block, int64_t ratio, const Value& x,
                           const Settings& settings) {
    Graph& graph = model.graph();
    const std::string prefix = block_prefix(block);
    const AttentionSettings& attention = settings.attention;
    const int64_t heads = attention.heads, size = attention.key_size;
    const Ropes& ropes = ratio > 0 ? settings.compressed : settings.windowed;

    const Value reduced = linear(model, prefix + "attn_q_a", x, model.size("attention.q_lora_rank"));
    const Value query_source = rms_norm(model, prefix + "attn_q_a_norm", reduced, settings.epsilon);
    Value queries =
        graph.view(linear(model, prefix + "attn_q_b", query_source, heads * size), {Symbol::tokens, heads, size});
    queries = ropes.forward.turn(graph, graph.apply(op::Norm{settings.epsilon}, {queries}));
    Value keys = graph.view(linear(model, prefix + "attn_kv", x, size), {Symbol::tokens, 1, size});
    keys = ropes.forward.turn(graph, rms_norm(model, prefix + "attn_kv_a_norm", keys, settings.epsilon));

    SparseKeys cache = {.recent = store_keys(model, prefix + "keys", keys, {.window = attention.window})};
    if (ratio > 0) {
        // Blocks with an indexer have overlapping entries, and so projections of twice the size.
        const bool indexed = model.rows_of(prefix + "attn_compressor_kv.weight") == 2 * size;
        const op::PoolTokens pooling = {ratio, indexed};
        const Value entries = compress(model, prefix + "attn_compressor", x, pooling, size, settings);
        cache.keys = store_keys(model, prefix + "entries", entries, {.tokens_per_entry = ratio});
        if (indexed) cache.chosen = choose(model, prefix, x, query_source, pooling, settings);
    }
    const Value attended = attend_sparsely(model, prefix, queries, cache, attention);
    return project_groups(model, prefix, ropes.back.turn(graph, attended), width_of(x));
}

ExpertSettings read_block_experts(ModelBuilder& model, int64_t block) {
    const auto clamped = [](float limit) {
        return op::Activation{limit > 0 ? op::Activation::swiglu_clamp : op::Activation::silu, limit};
    };
    ExpertSettings experts = read_experts(model, {.scoring = op::Route::sqrt_softplus});
    const float limit = model.block_number("swiglu_clamp_exp", block);
    experts.activation = clamped(limit);
    experts.shared_activation = clamped(model.block_number("swiglu_clamp_shexp", block, limit));

    const std::string table = block_prefix(block) + "ffn_gate_tid2eid.weight";
    if (const int64_t hashed = model.count("hash_layer_count", 0); model.has_tensor(table) != (block < hashed))
        model.set_error(fail("{} is {}, but tensor {} is {}", model.full_key("hash_layer_count"), hashed, table,
                             block < hashed ? "missing" : "there"));
    return experts;
}

// Early files state a block that predicts a further token, but neither have nor count it.
int64_t read_blocks(ModelBuilder& model) {
    const int64_t all = model.size("block_count");
    const std::string last = block_prefix(all - 1);
    const bool is_main = model.has_tensor(last + "attn_norm.weight") && !model.has_tensor(last + "nextn.enorm.weight");
    return is_main ? all : read_main_blocks(model);
}

}  // namespace

void trace_deepseek4(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length"), blocks = read_blocks(model);
    const Settings settings = read_settings(model, width);
    const float epsilon = settings.epsilon;
    // Experts that the token's id picks need a row for every token.
    const bool ends_hashed = model.count("hash_layer_count", 0) >= blocks;
    Graph& graph = model.graph();

    const auto run_block = [&](int64_t block, Value streams) {
        const std::string prefix = block_prefix(block);
        // A prediction head has only its window.
        const int64_t ratio = block < blocks ? model.block_count("attention.compress_ratios", block) : 0;
        HyperConnection link = connect_by_sinkhorn(model, prefix + "hc_attn", streams, epsilon);
        Value normed = rms_norm(model, prefix + "attn_norm", link.input, epsilon);
        streams = link.close(graph, compressed_attention(model, block, ratio, normed, settings));
        if (block == blocks - 1 && !ends_hashed) streams = output_streams(model, streams);
        link = connect_by_sinkhorn(model, prefix + "hc_ffn", streams, epsilon);
        normed = rms_norm(model, prefix + "ffn_norm", link.input, epsilon);
        return link.close(graph, mixture_of_experts(model, prefix, normed, read_block_experts(model, block)));
    };
    const auto join = [&](const std::string& weights, const std::string& norm, const Value& streams) {
        return rms_norm(model, norm, join_by_weights(model, weights, streams, epsilon), epsilon);
    };
    const auto join_head = [&](const std::string& prefix, const Value& streams) {
        return join(model.has_tensor(prefix + "hc_head_fn.weight") ? prefix + "hc_head" : "output_hc",
                    own_or_shared(model, prefix + "shared_head_norm", "output_norm"), streams);
    };

    const Embedding embedding = embed_tokens(model, width);
    Value streams = open_streams(model, embedding.rows);
    for (int64_t block = 0; block < blocks && model.ok(); block++) streams = run_block(block, streams);
    if (ends_hashed) streams = output_streams(model, streams);
    finish_decoder(model, embedding, streams, join("output_hc", "output_norm", streams),
                   {blocks, epsilon, run_block, join_head});
}

}  // namespace skiff
