#include <cmath>

#include "layers/attention.h"
#include "models/families.h"

namespace skiff {

void trace_gemma3(ModelBuilder& model) {
    const int64_t blocks = model.size("block_count"), width = model.size("embedding_length");
    const int64_t hidden_width = model.size("feed_forward_length");
    const float epsilon = model.number("attention.layer_norm_rms_epsilon");
    Graph& graph = model.graph();

    AttentionSettings global = read_attention_sizes(model, width);
    global.head_norm_epsilon = epsilon;
    // The 27B model scales scores as if its heads split the embedding. GGUF files do not state it.
    const bool is_27b = blocks == 62 && width == 5376;
    const int64_t scaled_size = is_27b ? width / global.heads : global.key_size;
    global.scale = model.number("attention.scale", 1 / std::sqrt(static_cast<float>(scaled_size)));
    global.rotary = read_rotary(model, RopeSettings::Mode::halves, global.key_size);
    AttentionSettings local = global;
    local.window = model.count("attention.sliding_window", 0);
    local.rotary = read_window_rotary(model, RopeSettings::Mode::halves, local.key_size);

    const Embedding embedding = embed_tokens(model, width);
    Value x = graph.map(Expression::operand(0) * std::sqrt(static_cast<float>(width)), {embedding.rows});
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        const auto norm = [&](const char* name, const Value& rows) {
            return rms_norm(model, prefix + name, rows, epsilon);
        };
        const AttentionSettings& attention = local.window > 0 && block_slides(model, block, 6) ? local : global;
        x = graph.add(x, norm("post_attention_norm", self_attention(model, prefix, norm("attn_norm", x), attention)));
        if (block == blocks - 1) x = output_rows(model, x);
        const Value branch = gated_feed_forward(model, prefix, norm("ffn_norm", x), hidden_width, op::Activation::gelu);
        x = graph.add(x, norm("post_ffw_norm", branch));
    }
    output_logits(model, rms_norm(model, "output_norm", x, epsilon), embedding,
                  model.number("final_logit_softcapping", 0));
}

}  // namespace skiff
