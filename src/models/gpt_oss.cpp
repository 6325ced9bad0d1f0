#include "layers/attention.h"
#include "layers/experts.h"
#include "models/families.h"

namespace skiff {

void trace_gpt_oss(ModelBuilder& model) {
    const int64_t blocks = model.size("block_count"), width = model.size("embedding_length");
    const float epsilon = model.number("attention.layer_norm_rms_epsilon");
    Graph& graph = model.graph();

    AttentionSettings attention = read_attention_sizes(model, width);
    attention.sinks = true;
    attention.rotary = read_rotary(model, RopeSettings::Mode::halves, attention.key_size);
    const int64_t window = model.size("attention.sliding_window");

    ExpertSettings experts = read_experts(model, {.scoring = op::Route::late_softmax, .normalize = false});
    experts.activation = {
        .kind = op::Activation::swiglu_oai, .limit = model.number("swiglu_clamp_exp", 7), .alpha = 1.702f};

    const Embedding embedding = embed_tokens(model, width);
    Value x = embedding.rows;
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        attention.window = block % 2 == 0 ? window : 0;
        x = graph.add(x, self_attention(model, prefix, rms_norm(model, prefix + "attn_norm", x, epsilon), attention));
        if (block == blocks - 1) x = output_rows(model, x);
        x = mixture_of_experts(model, prefix, rms_norm(model, prefix + "post_attention_norm", x, epsilon), experts, x);
    }
    output_logits(model, rms_norm(model, "output_norm", x, epsilon), embedding);
}

}  // namespace skiff
