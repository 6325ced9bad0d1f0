#include "layers/latent_attention.h"
#include "models/families.h"
#include "models/llama_decoder.h"

namespace skiff {

void trace_deepseek2(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length");
    const LatentSettings attention = read_latent_attention(model, width, RopeSettings::Mode::adjacent);
    std::optional<ExpertSettings> experts;
    if (model.count("expert_count", 0) > 0) {
        // Some files do not state their scoring. Every model with a selection bias uses sigmoids.
        const bool has_bias =
            model.has_tensor(block_prefix(model.count("leading_dense_block_count", 0)) + "exp_probs_b.bias");
        experts =
            read_experts(model, {.scoring = has_bias ? op::Route::sigmoid : op::Route::softmax, .normalize = false});
    }
    const auto attend = [&](const std::string& prefix, const Value& x) {
        return latent_attention(model, prefix, x, attention);
    };
    trace_llama_decoder(model, width, attend, experts);
}

}  // namespace skiff
