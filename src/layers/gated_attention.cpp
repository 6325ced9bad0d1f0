#include "layers/gated_attention.h"

namespace skiff {

GatedHeads project_gated_heads(ModelBuilder& model, const std::string& prefix, const Value& x,
                               const AttentionSettings& settings) {
    Graph& graph = model.graph();
    const auto project = [&](const char* name, int64_t heads, int64_t size) {
        return graph.view(linear(model, prefix + name, x, heads * size, settings.bias), {Symbol::tokens, heads, size});
    };
    const Value both = project("attn_q", settings.heads, settings.key_size + settings.value_size);
    const Value keys = project("attn_k", settings.key_value_heads, settings.key_size);
    const Value values = project("attn_v", settings.key_value_heads, settings.value_size);
    const Value queries = graph.slice(both, -1, 0, settings.key_size);
    const Value gates = graph.slice(both, -1, settings.key_size, settings.value_size);
    return {{position_heads(model, prefix + "attn_q_norm", queries, settings),
             position_heads(model, prefix + "attn_k_norm", keys, settings), values},
            gates};
}

Value gated_attention(ModelBuilder& model, const std::string& prefix, const Value& x,
                      const AttentionSettings& settings) {
    const auto [heads, gates] = project_gated_heads(model, prefix, x, settings);
    const CachedHeads cache = cache_heads(model, prefix, heads.keys, heads.values, settings);
    const Value attended = attend(model, prefix, heads.queries, cache, settings);
    return project_output(model, prefix, sigmoid_gate(model.graph(), attended, gates), width_of(x), settings.bias);
}

}  // namespace skiff
