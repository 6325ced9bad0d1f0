#include "layers/attention.h"
#include "layers/experts.h"
#include "models/families.h"

namespace skiff {

void trace_gpt_oss(ModelBuilder& model) {
    const int64_t blocks = model.size("block_count"), width = model.size("embedding_length");
    const float epsilon = model.number("attention.layer_norm_rms_epsilon");
    Graph& graph = model.graph();

    AttentionSettings global = read_attention_sizes(model, width);
    global.sinks = true;
    RopeSettings rope = read_rope_settings(model, RopeSettings::Mode::halves, global.key_size);
    global.rotary = make_rotary(model, rope);
    AttentionSettings local = global;
    local.window = model.size("attention.sliding_window");
    if (const float base = model.number("rope.freq_base_swa", rope.base); base != rope.base) {
        rope.base = base;
        local.rotary = make_rotary(model, rope);
    }

    ExpertSettings experts = read_experts(model, {.scoring = op::Route::late_softmax, .normalize = false});
    experts.activation = {
        .kind = op::Activation::swiglu_oai, .limit = model.number("swiglu_clamp_exp", 7), .alpha = 1.702f};

    const Embedding embedding = embed_tokens(model, width);
    Value x = embedding.rows;
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        const AttentionSettings& attention = block_slides(model, block, 2) ? local : global;
        x = graph.add(x, self_attention(model, prefix, rms_norm(model, prefix + "attn_norm", x, epsilon), attention));
        if (block == blocks - 1) x = output_rows(model, x);
        x = mixture_of_experts(model, prefix, rms_norm(model, prefix + "post_attention_norm", x, epsilon), experts, x);
    }
    output_logits(model, rms_norm(model, "output_norm", x, epsilon), embedding);
}

}  // namespace skiff
