// Qwen3.5's hybrid with gated hyper-connections in place of its norms, a memory of n-grams, and attention over the
// runs of tokens that an indexer chooses.
#include "layers/experts.h"
#include "layers/gated_attention.h"
#include "layers/hyper_connections.h"
#include "layers/ngram_memory.h"
#include "layers/prediction_head.h"
#include "layers/recurrent.h"
#include "layers/sparse_attention.h"
#include "models/families.h"

namespace skiff {
namespace {

// A run's key is the mean of its tokens' keys, placed where the run starts.
Value choose_runs(ModelBuilder& model, const std::string& prefix, const Value& x, int64_t run, const Rotary& rotary,
                  float epsilon) {
    Graph& graph = model.graph();
    const auto [heads, size, tokens] = read_indexer(model);
    if (tokens % run != 0)
        model.set_error(
            fail("{} is {}, which is not whole runs of {}", model.full_key("attention.indexer.top_k"), tokens, run));
    const Value query_rows = linear(model, prefix + "indexer.q_proj", x, heads * size);
    const Value key_rows = linear(model, prefix + "indexer.k_proj", x, size);
    const Value queries = rotary.turn(graph, rms_norm(model, prefix + "indexer.q_norm",
                                                      graph.view(query_rows, {Symbol::tokens, heads, size}), epsilon));
    const auto [means, starts] = pool_tokens(model, prefix + "indexer.runs", {run}, key_rows);
    const Value keys = rotary.turn(graph, rms_norm(model, prefix + "indexer.k_norm", means, epsilon), starts);
    return choose_entries(model, prefix, {tokens / run, run}, queries, {}, keys);
}

Value indexed_attention(ModelBuilder& model, int64_t block, const Value& x, const AttentionSettings& settings,
                        const Rotary& rotary, float epsilon) {
    const std::string prefix = block_prefix(block);
    const int64_t run = model.block_count("attention.compress_ratios", block, 0);
    if (run == 0) {
        model.ignore_all(prefix + "indexer.");
        return gated_attention(model, prefix, x, settings);
    }
    const auto [heads, gates] = project_gated_heads(model, prefix, x, settings);
    const SparseKeys cache = {.keys = store_keys(model, prefix + "keys", heads.keys),
                              .values = store_values(model, prefix + "values", heads.values),
                              .chosen = choose_runs(model, prefix, x, run, rotary, epsilon),
                              .run = run};
    const Value attended = attend_sparsely(model, prefix, heads.queries, cache, settings);
    return project_output(model, prefix, sigmoid_gate(model.graph(), attended, gates), width_of(x));
}

DeltaNetOptions::OutputGate read_output_gate(ModelBuilder& model) {
    const std::string gate = model.word("ssm.output_gate", "sigmoid");
    if (gate != "sigmoid" && gate != "silu")
        model.set_error(fail("{} is '{}': Skiff knows sigmoid and silu", model.full_key("ssm.output_gate"), gate));
    return gate == "silu" ? DeltaNetOptions::silu : DeltaNetOptions::sigmoid;
}

}  // namespace

void trace_qwen4exp(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length"), blocks = read_main_blocks(model);
    const RecurrentSettings recurrent = read_recurrent(model);
    const DeltaNetOptions delta_net = {.output_gate = read_output_gate(model)};
    const float epsilon = recurrent.epsilon;
    AttentionSettings attention = read_attention_sizes(model, width);
    // Text has the same position on every axis, so the rope's sections make no difference.
    const Rotary rotary = read_rotary(model, RopeSettings::Mode::halves, attention.key_size);
    attention.rotary = rotary;
    attention.head_norm_epsilon = epsilon;
    const ExpertSettings experts = read_experts(model);
    const std::optional<int64_t> ngram_block = read_ngram_block(model, blocks);
    Graph& graph = model.graph();

    const auto run_block = [&](int64_t block, Value streams) {
        const std::string prefix = block_prefix(block);
        if (block == ngram_block) streams = recall_ngrams(model, prefix, streams, epsilon);
        HyperConnection link = connect_by_gates(model, prefix + "hc_attn", streams, epsilon);
        streams = link.close(graph, block < blocks && is_recurrent_block(model, block)
                                        ? gated_delta_net(model, prefix, link.input, recurrent, delta_net)
                                        : indexed_attention(model, block, link.input, attention, rotary, epsilon));
        if (block == blocks - 1) streams = output_streams(model, streams);
        link = connect_by_gates(model, prefix + "hc_ffn", streams, epsilon);
        return link.close(graph, mixture_of_experts(model, prefix, link.input, experts));
    };
    const auto join_head = [&](const std::string& prefix, const Value& streams) {
        return join_by_gates(model, prefix + "hc_head", streams, epsilon);
    };

    const Embedding embedding = embed_tokens(model, width);
    Value streams = open_streams(model, embedding.rows);
    for (int64_t block = 0; block < blocks && model.ok(); block++) streams = run_block(block, streams);
    finish_decoder(model, embedding, streams, join_by_gates(model, "output_hc", streams, epsilon),
                   {blocks, epsilon, run_block, join_head});
}

}  // namespace skiff
