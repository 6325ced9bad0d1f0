#include "layers/attention.h"
#include "models/families.h"

namespace skiff {

void trace_gpt2(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length");
    const int64_t blocks = model.size("block_count");
    const int64_t hidden_width = model.size("feed_forward_length");
    const float epsilon = model.number("attention.layer_norm_epsilon");
    AttentionSettings attention = read_attention_sizes(model, width);
    attention.bias = Bias::required;
    Graph& graph = model.graph();

    const Embedding embedding = embed_tokens(model, width);
    Value x = graph.add(embedding.rows, embed_positions(model, width));
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        Value normed = layer_norm(model, prefix + "attn_norm", x, epsilon);
        x = graph.add(x, self_attention(model, prefix, normed, attention));
        if (block == blocks - 1) x = output_rows(model, x);
        normed = layer_norm(model, prefix + "ffn_norm", x, epsilon);
        x = graph.add(x, feed_forward(model, prefix, normed, hidden_width, op::Activation::gelu, Bias::required));
    }
    output_logits(model, layer_norm(model, "output_norm", x, epsilon), embedding);
}

}  // namespace skiff
