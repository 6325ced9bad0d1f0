// Qwen3-Next and Qwen3.5: most blocks have a Gated Delta Net, and every few have gated attention.
#include "layers/experts.h"
#include "layers/gated_attention.h"
#include "layers/prediction_head.h"
#include "layers/recurrent.h"
#include "models/families.h"

namespace skiff {
namespace {

void trace_hybrid(ModelBuilder& model, const DeltaNetOptions& delta_net, const std::optional<ExpertSettings>& experts) {
    const int64_t width = model.size("embedding_length"), blocks = read_main_blocks(model);
    const RecurrentSettings recurrent = read_recurrent(model);
    const float epsilon = recurrent.epsilon;
    AttentionSettings attention = read_attention_sizes(model, width);
    attention.head_norm_epsilon = epsilon;
    // Text has the same position on every axis, so Qwen3.5's rope sections make no difference.
    attention.rotary = read_rotary(model, RopeSettings::Mode::halves, attention.key_size);
    Graph& graph = model.graph();

    const auto run_block = [&](int64_t block, Value x) {
        const std::string prefix = block_prefix(block);
        Value normed = rms_norm(model, prefix + "attn_norm", x, epsilon);
        const bool is_recurrent = block < blocks && is_recurrent_block(model, block);
        x = graph.add(x, is_recurrent ? gated_delta_net(model, prefix, normed, recurrent, delta_net)
                                      : gated_attention(model, prefix, normed, attention));
        if (block == blocks - 1) x = output_rows(model, x);
        normed = rms_norm(model, prefix + "post_attention_norm", x, epsilon);
        if (experts && !model.has_tensor(prefix + "ffn_up.weight"))
            return mixture_of_experts(model, prefix, normed, *experts, x);
        return graph.add(x, gated_feed_forward(model, prefix, normed, model.block_size("feed_forward_length", block),
                                               op::Activation::silu));
    };
    trace_decoder(model, width, blocks, epsilon, run_block);
}

// Every block has a shared expert, whose width a file need not state.
ExpertSettings read_hybrid_experts(ModelBuilder& model) {
    ExpertSettings experts = read_experts(model);
    if (experts.shared_width == 0) experts.shared_width = model.size("feed_forward_length");
    return experts;
}

}  // namespace

void trace_qwen35(ModelBuilder& model) { trace_hybrid(model, {}, std::nullopt); }
void trace_qwen35moe(ModelBuilder& model) { trace_hybrid(model, {}, read_hybrid_experts(model)); }
void trace_qwen3next(ModelBuilder& model) { trace_hybrid(model, {.cycle_groups = false}, read_hybrid_experts(model)); }

}  // namespace skiff
