#include "layers/gated_attention.h"

namespace skiff {

GatedHeads project_gated_heads(ModelBuilder& model, const std::string& prefix, const Value& x,
                               const AttentionSettings& settings) {
    Graph& graph = model.graph();
    const int64_t both_size = settings.key_size + settings.value_size;
    const std::vector<Value> rows = project_rows(model, prefix, x, settings, both_size);
    const Value both = graph.view(rows[0], {Symbol::tokens, settings.heads, both_size});
    const Value keys = graph.view(rows[1], {Symbol::tokens, settings.key_value_heads, settings.key_size});
    const Value values = graph.view(rows[2], {Symbol::tokens, settings.key_value_heads, settings.value_size});
    const Value queries = graph.slice(both, -1, 0, settings.key_size);
    const Value gates = graph.slice(both, -1, settings.key_size, settings.value_size);
    return {{position_heads(model, prefix + "attn_q_norm", queries, settings),
             position_heads(model, prefix + "attn_k_norm", keys, settings), values},
            gates};
}

Value gated_attention(ModelBuilder& model, const std::string& prefix, const Value& x,
                      const AttentionSettings& settings) {
    const auto [heads, gates] = project_gated_heads(model, prefix, x, settings);
    const Value attended = attend(model, prefix, cache_heads(model, prefix, heads, settings), settings);
    return project_output(model, prefix, sigmoid_gate(model.graph(), attended, gates), width_of(x), settings.bias);
}

}  // namespace skiff
