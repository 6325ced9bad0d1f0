// DeepSeek-V3.2 and GLM-5: latent attention over the tokens that an indexer chooses.
#include "layers/latent_attention.h"
#include "layers/sparse_attention.h"
#include "models/families.h"
#include "models/llama_decoder.h"

namespace skiff {
namespace {

struct Variant {
    bool indexer_turns_halves;
    bool shares_choices;  // in files that do not say which blocks do
};

// The others attend to what the last block with one chose.
bool has_indexer(ModelBuilder& model, int64_t block, const Variant& variant) {
    constexpr std::string_view key = "attention.indexer.types";
    if (!model.has(key)) return !variant.shares_choices || block < 2 || block % 4 == 2;
    const bool has_one = model.block_count(key, block) != 0;
    if (block == 0 && !has_one) model.set_error(fail("{} leaves the first block no indexer", model.full_key(key)));
    return has_one;
}

Value choose_tokens(ModelBuilder& model, const std::string& prefix, const Value& x, const Value& query_source,
                    const Rotary& rotary) {
    Graph& graph = model.graph();
    const auto [heads, size, chosen] = read_indexer(model);
    const Value queries = graph.view(linear(model, prefix + "indexer.attn_q_b", query_source, heads * size),
                                     {Symbol::tokens, heads, size});
    const Value keys =
        layer_norm(model, prefix + "indexer.k_norm",
                   graph.view(linear(model, prefix + "indexer.attn_k", x, size), {Symbol::tokens, 1, size}),
                   model.number("attention.layer_norm_epsilon", 1e-6f));
    const Value weights = linear(model, prefix + "indexer.proj", x, heads);
    const Value turned_queries = rotary.turn(graph, queries);
    return choose_entries(model, prefix, {chosen}, turned_queries, weights, rotary.turn(graph, keys));
}

void trace_indexed(ModelBuilder& model, const Variant& variant) {
    const int64_t width = model.size("embedding_length");
    const LatentSettings latent = read_latent_attention(model, width, RopeSettings::Mode::adjacent);
    Rotary indexer_rotary = latent.attention.rotary.value_or(Rotary());
    indexer_rotary.rope.split_halves = variant.indexer_turns_halves;

    const int64_t blocks = read_main_blocks(model);
    int64_t block = 0;
    Value chosen;
    const auto attend = [&](const std::string& prefix, const Value& x) {
        const LatentHeads heads = project_latent(model, prefix, x, latent);
        // A prediction head runs in steps of its own, so it cannot share a choice. Without an indexer it sees all.
        const bool is_head = block >= blocks;
        if (is_head) chosen = {};
        if (is_head ? model.has_tensor(prefix + "indexer.proj.weight") : has_indexer(model, block++, variant))
            chosen = choose_tokens(model, prefix, x, heads.query_source, indexer_rotary);
        else
            model.ignore_all(prefix + "indexer.");
        const SparseKeys cache = {.keys = store_keys(model, prefix + "keys", heads.keys), .chosen = chosen};
        const Value attended = attend_sparsely(model, prefix, heads.queries, cache, latent.attention);
        return expand_latent(model, prefix, attended, width, latent);
    };
    trace_llama_decoder(model, width, attend, read_experts(model, {.scoring = op::Route::sigmoid, .normalize = false}));
}

}  // namespace

void trace_deepseek32(ModelBuilder& model) {
    trace_indexed(model, {.indexer_turns_halves = true, .shares_choices = false});
}

void trace_glm_dsa(ModelBuilder& model) {
    // Early files of GLM-5.2 differ from those of GLM-5.1 only in their context.
    trace_indexed(model, {.indexer_turns_halves = false, .shares_choices = model.trained_context() >= 1 << 20});
}

}  // namespace skiff
