// The types with latent attention.
#include <algorithm>
#include <cmath>

#include "gguf/hf/decoder.h"

namespace skiff::hf {
namespace {

using enum Transform;

constexpr uint32_t softmax_scoring = 1, sigmoid_scoring = 2;
constexpr uint32_t max_prediction_layers = 64;

constexpr TensorRule latent_rules[] = {
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.q_a_proj", "blk.#.attn_q_a"},
    {"layers.#.self_attn.q_a_layernorm", "blk.#.attn_q_a_norm"},
    {"layers.#.self_attn.q_b_proj", "blk.#.attn_q_b"},
    {"layers.#.self_attn.kv_a_proj_with_mqa", "blk.#.attn_kv_a_mqa"},
    {"layers.#.self_attn.kv_a_layernorm", "blk.#.attn_kv_a_norm"},
    {"layers.#.self_attn.kv_b_proj", "blk.#.attn_kv_b"},
    {"layers.#.mlp.gate", "blk.#.ffn_gate_inp", widen},
    {"layers.#.mlp.gate.e_score_correction_bias", "blk.#.exp_probs_b.bias"},
    {"layers.#.mlp.experts", "blk.#.", experts},
    {"layers.#.mlp.shared_experts.gate_proj", "blk.#.ffn_gate_shexp"},
    {"layers.#.mlp.shared_experts.up_proj", "blk.#.ffn_up_shexp"},
    {"layers.#.mlp.shared_experts.down_proj", "blk.#.ffn_down_shexp"},
};

void describe_latent(const Config& config, const DecoderDefaults& defaults, Description& model) {
    const uint32_t context_length = describe_sizes(config, defaults, model);
    require_activation(config, "hidden_act", {"silu", "swish"});
    model.head_size = config.count("qk_rope_head_dim");
    model.set("attention.key_length", config.count("qk_nope_head_dim") + model.head_size);
    model.set("attention.value_length",
              config.count("v_head_dim", config.count("hidden_size") / config.count("num_attention_heads")));
    model.set("attention.kv_lora_rank", config.count("kv_lora_rank"));
    model.set("attention.q_lora_rank", config.index("q_lora_rank", 0));
    describe_rope(config, context_length, model, {.latent = true});
}

void describe_minicpm3(const Config& config, Description& model) {
    describe_latent(config, {.context_length = 32768, .epsilon = 1e-5, .tied_embeddings = true}, model);
    const auto divisor = [&](const char* key, double whole, double fallback) {
        return config.is_null(key) ? 1 : whole / config.number(key, fallback);
    };
    model.set<float>("embedding_scale", config.number("scale_emb", 12));
    model.set<float>("residual_scale", 1 / divisor("scale_depth", std::sqrt(model.layers), 1.4));
    model.set<float>("logit_scale", divisor("dim_model_base", config.count("hidden_size"), 256));
}

// Which blocks are dense follows from their tensors.
void describe_mixture(const Config& config, const DecoderDefaults& defaults, uint32_t scoring, Description& model) {
    describe_latent(config, defaults, model);
    if (!config.flag("rope_interleave", true)) config.refuse("rope_interleave");
    if (const char* name = scoring == sigmoid_scoring ? "sigmoid" : "softmax";
        config.text("scoring_func", name) != name)
        config.refuse("scoring_func");
    model.set("expert_gating_func", scoring);
    model.set("expert_count", config.count("n_routed_experts"));
    model.set("expert_used_count", config.count("num_experts_per_tok"));
    model.set("expert_feed_forward_length", config.count("moe_intermediate_size"));
    model.set("expert_shared_count", config.index("n_shared_experts", 0));
    model.set<float>("expert_weights_scale", config.number("routed_scaling_factor"));
    const uint32_t predicting = std::min(config.index("num_nextn_predict_layers", 0), max_prediction_layers);
    for (uint32_t layer = 0; layer < predicting; layer++)
        model.unused_prefixes.push_back(fmt::format("model.layers.{}.", model.layers + layer));
}

void describe_groups(const Config& config, Description& model) {
    model.set("expert_group_count", config.count("n_group"));
    model.set("expert_group_used_count", config.count("topk_group"));
    model.set("expert_weights_norm", config.flag("norm_topk_prob", true));
}

void describe_deepseek_v2(const Config& config, Description& model) {
    describe_mixture(config, {2048}, softmax_scoring, model);
    // Its groups compete by their best expert, and the router's by their best two.
    if (config.text("topk_method", "greedy") != "greedy" && config.count("topk_group", 1) < config.count("n_group", 1))
        config.refuse("topk_method");
    if (config.flag("norm_topk_prob", false)) config.refuse("norm_topk_prob");
}

void describe_deepseek_v3(const Config& config, Description& model) {
    describe_mixture(config, {4096}, sigmoid_scoring, model);
    describe_groups(config, model);
}

void describe_glm4_moe_lite(const Config& config, Description& model) {
    describe_mixture(config, {.context_length = 202752, .epsilon = 1e-5}, sigmoid_scoring, model);
    describe_groups(config, model);
}

void describe_mistral4(const Config& config, Description& model) {
    describe_mixture(config, {1048576}, softmax_scoring, model);
    describe_groups(config, model);
}

constexpr Family known_families[] = {
    {"deepseek_v2", "deepseek2", "model.", describe_deepseek_v2, latent_rules, decoder_rules},
    {"deepseek_v3", "deepseek2", "model.", describe_deepseek_v3, latent_rules, decoder_rules},
    {"glm4_moe_lite", "deepseek2", "model.", describe_glm4_moe_lite, latent_rules, decoder_rules},
    {"minicpm3", "minicpm3", "model.", describe_minicpm3, latent_rules, decoder_rules},
    {"mistral4", "mistral4", "model.", describe_mistral4, latent_rules, decoder_rules},
};

}  // namespace

std::span<const Family> latent_families() { return known_families; }

}  // namespace skiff::hf
