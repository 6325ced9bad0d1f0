// Qwen3-Next and Qwen3.5: most blocks have a Gated Delta Net, and every few have gated attention.
#include "layers/gated_attention.h"
#include "layers/recurrent.h"
#include "models/families.h"

namespace skiff {
namespace {

void trace_hybrid(ModelBuilder& model, const DeltaNetOptions& delta_net) {
    const int64_t width = model.size("embedding_length"), blocks = read_main_blocks(model);
    const RecurrentSettings recurrent = read_recurrent(model);
    const float epsilon = recurrent.epsilon;
    AttentionSettings attention = read_attention_sizes(model, width);
    attention.head_norm_epsilon = epsilon;
    // Text has the same position on every axis, so Qwen3.5's rope sections make no difference.
    attention.rotary = read_rotary(model, RopeSettings::Mode::halves, attention.key_size);
    Graph& graph = model.graph();

    const Embedding embedding = embed_tokens(model, width);
    Value x = embedding.rows;
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        Value normed = rms_norm(model, prefix + "attn_norm", x, epsilon);
        x = graph.add(x, is_recurrent_block(model, block) ? gated_delta_net(model, prefix, normed, recurrent, delta_net)
                                                          : gated_attention(model, prefix, normed, attention));
        if (block == blocks - 1) x = output_rows(model, x);
        normed = rms_norm(model, prefix + "post_attention_norm", x, epsilon);
        x = graph.add(
            x, gated_feed_forward(model, prefix, normed, model.size("feed_forward_length"), op::Activation::silu));
    }
    output_logits(model, rms_norm(model, "output_norm", x, epsilon), embedding);
}

}  // namespace

void trace_qwen35(ModelBuilder& model) { trace_hybrid(model, {}); }

}  // namespace skiff
