#include "layers/prediction_head.h"
#include "models/families.h"
#include "models/llama_decoder.h"

namespace skiff {

void trace_llama_decoder(ModelBuilder& model, int64_t width, const AttentionLayer& attention,
                         const std::optional<ExpertSettings>& experts) {
    const int64_t blocks = read_main_blocks(model);
    const float epsilon = model.number("attention.layer_norm_rms_epsilon");
    Graph& graph = model.graph();

    const auto run_block = [&](int64_t block, Value x) {
        const std::string prefix = block_prefix(block);
        Value normed = rms_norm(model, prefix + "attn_norm", x, epsilon);
        x = graph.add(x, attention(prefix, normed));
        if (block == blocks - 1) x = output_rows(model, x);
        normed = rms_norm(model, prefix + "ffn_norm", x, epsilon);
        if (experts && !model.has_tensor(prefix + "ffn_up.weight"))
            return mixture_of_experts(model, prefix, normed, *experts, x);
        return graph.add(
            x, gated_feed_forward(model, prefix, normed, model.size("feed_forward_length"), op::Activation::silu));
    };
    trace_decoder(model, width, blocks, epsilon, run_block);
}

void trace_llama_decoder(ModelBuilder& model, int64_t width, const AttentionSettings& attention,
                         const std::optional<ExpertSettings>& experts) {
    const auto attend = [&](const std::string& prefix, const Value& x) {
        return self_attention(model, prefix, x, attention);
    };
    trace_llama_decoder(model, width, attend, experts);
}

void trace_llama(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length");
    AttentionSettings attention = read_attention_sizes(model, width);
    attention.rotary = read_rotary(model, RopeSettings::Mode::adjacent, attention.key_size);
    attention.window = model.count("attention.sliding_window", 0);
    const bool is_mixtral = model.count("expert_count", 0) > 0;
    trace_llama_decoder(model, width, attention, is_mixtral ? std::optional(read_experts(model)) : std::nullopt);
}

}  // namespace skiff
