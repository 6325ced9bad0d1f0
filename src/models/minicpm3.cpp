#include <cmath>

#include "layers/latent_attention.h"
#include "models/families.h"

namespace skiff {

void trace_minicpm3(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length");
    const int64_t blocks = model.size("block_count");
    const int64_t hidden_width = model.size("feed_forward_length");
    const LatentSettings attention = read_latent_attention(model, width, RopeSettings::Mode::halves);
    const float epsilon = attention.epsilon;
    // GGUF files do not state these. The fallbacks are those of MiniCPM3-4B.
    const float embedding_scale = model.number("embedding_scale", 12);
    const float residual_scale = model.number("residual_scale", 1.4f / std::sqrt(static_cast<float>(blocks)));
    const float logit_divisor = model.number("logit_scale", static_cast<float>(width) / 256);
    if (logit_divisor == 0) model.set_error(fail("{} is 0", model.full_key("logit_scale")));
    Graph& graph = model.graph();
    const Expression first = Expression::operand(0), add_branch = first + Expression::operand(1) * residual_scale;

    const Embedding embedding = embed_tokens(model, width);
    Value x = graph.map(first * embedding_scale, {embedding.rows});
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        Value normed = rms_norm(model, prefix + "attn_norm", x, epsilon);
        x = graph.map(add_branch, {x, latent_attention(model, prefix, normed, attention)});
        if (block == blocks - 1) x = output_rows(model, x);
        normed = rms_norm(model, prefix + "ffn_norm", x, epsilon);
        x = graph.map(add_branch, {x, gated_feed_forward(model, prefix, normed, hidden_width, op::Activation::silu)});
    }
    output_logits(model, graph.map(first / logit_divisor, {rms_norm(model, "output_norm", x, epsilon)}), embedding);
}

}  // namespace skiff
