#include <algorithm>
#include <cmath>
#include <utility>

#include "gguf/hf/decoder.h"

namespace skiff::hf {
namespace {

using enum Transform;

constexpr TensorRule gemma3_rules[] = {
    {"norm", "output_norm", plus_one},
    {"layers.#.input_layernorm", "blk.#.attn_norm", plus_one},
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k"},
    {"layers.#.self_attn.q_norm", "blk.#.attn_q_norm", plus_one},
    {"layers.#.self_attn.k_norm", "blk.#.attn_k_norm", plus_one},
    {"layers.#.post_attention_layernorm", "blk.#.post_attention_norm", plus_one},
    {"layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm", plus_one},
    {"layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm", plus_one},
};

constexpr TensorRule gemma4_rules[] = {
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"},
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k"},
    {"layers.#.self_attn.q_norm", "blk.#.attn_q_norm"},
    {"layers.#.self_attn.k_norm", "blk.#.attn_k_norm"},
    {"layers.#.post_attention_layernorm", "blk.#.post_attention_norm"},
    {"layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm"},
    {"layers.#.pre_feedforward_layernorm_2", "blk.#.pre_ffw_norm_2"},
    {"layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm"},
    {"layers.#.post_feedforward_layernorm_1", "blk.#.post_ffw_norm_1"},
    {"layers.#.post_feedforward_layernorm_2", "blk.#.post_ffw_norm_2"},
    {"layers.#.router.proj", "blk.#.ffn_gate_inp", widen},
    {"layers.#.router.scale", "blk.#.ffn_gate_inp.scale"},
    {"layers.#.router.per_expert_scale", "blk.#.ffn_down_exps.scale"},
    {"layers.#.experts", "blk.#.", experts},
    {"layers.#.per_layer_input_gate", "blk.#.inp_gate"},
    {"layers.#.per_layer_projection", "blk.#.proj"},
    {"layers.#.post_per_layer_input_norm", "blk.#.post_norm"},
    {"layers.#.layer_scalar", "blk.#.layer_output_scale.weight"},
};

// Returns the context length.
uint32_t describe_gemma(const Config& config, uint32_t vocabulary, uint32_t window, Description& model) {
    const uint32_t context_length = describe_sizes(config,
                                                   {.context_length = 131072,
                                                    .head_size = 256,
                                                    .tied_embeddings = true,
                                                    .heads = 8,
                                                    .key_value_heads = 4,
                                                    .vocabulary = vocabulary},
                                                   model);
    require_activation(config, "hidden_activation", {"gelu_pytorch_tanh", "gelu_new"});
    model.set("attention.sliding_window",
              config.is_null("sliding_window") ? 0 : config.count("sliding_window", window));
    if (config.has("final_logit_softcapping"))
        model.set<float>("final_logit_softcapping", config.number("final_logit_softcapping"));

    const Config local = config.section("rope_parameters").section("sliding_attention");
    if (local.text("rope_type", "default") != "default") local.refuse("rope_type");
    model.set<float>("rope.freq_base_swa", local.number("rope_theta", config.number("rope_local_base_freq", 10000)));
    return context_length;
}

void describe_gemma3(const Config& config, Description& model) {
    describe_rope(config, describe_gemma(config, 262208, 4096, model), model,
                  {.base = 1e6, .section = "full_attention"});
    model.set<float>("attention.scale", 1 / std::sqrt(config.number("query_pre_attn_scalar", 256)));
    if (config.has("layer_types"))
        model.set("attention.sliding_window_pattern", read_layer_types(config, model.layers));
    else
        model.set("attention.sliding_window_pattern", config.count("sliding_window_pattern", 6));
    if (config.has("attn_logit_softcapping")) config.refuse("attn_logit_softcapping");
    if (config.flag("use_bidirectional_attention", false)) config.refuse("use_bidirectional_attention");
}

// The published folders give the global layers' sizes once. transformers now writes them for each layer.
void describe_gemma4_heads(const Config& config, const std::vector<uint32_t>& slides, Description& model) {
    const uint32_t local_size = model.head_size, local_heads = config.count("num_key_value_heads", 4);
    const bool by_layer = config.has("per_layer_config");
    const uint32_t global_size = by_layer ? local_size : config.count("global_head_dim", 512);
    const uint32_t global_heads = !by_layer && config.flag("attention_k_eq_v", false)
                                      ? config.count("num_global_key_value_heads", local_heads)
                                      : local_heads;
    std::optional<uint32_t> sizes[] = {std::nullopt, local_size};
    std::vector<uint32_t> heads;
    for (size_t layer = 0; layer < slides.size(); layer++) {
        const std::string key = fmt::format("{:0{}}", layer, std::to_string(slides.size() - 1).size());
        const Config own = config.section("per_layer_config").section(key.c_str());
        const uint32_t size = own.count("head_dim", slides[layer] ? local_size : global_size);
        if (std::exchange(sizes[slides[layer]], size).value_or(size) != size) own.refuse("head_dim");
        heads.push_back(own.count("num_key_value_heads", slides[layer] ? local_heads : global_heads));
    }
    model.head_size = sizes[0].value_or(global_size);
    model.set("attention.head_count_kv", heads);
    for (const char* length : {"key_length", "value_length"}) {
        model.set(fmt::format("attention.{}", length), model.head_size);
        model.set(fmt::format("attention.{}_swa", length), local_size);
    }
    model.set("rope.dimension_count_swa", local_size);
}

void describe_any_gemma4(const Config& config, uint32_t window, uint32_t block_input_width, Description& model) {
    const uint32_t context_length = describe_gemma(config, 262144, window, model);
    const std::vector<uint32_t> slides = read_layer_types(config, model.layers);
    model.set("attention.sliding_window_pattern", slides);
    describe_gemma4_heads(config, slides, model);
    // transformers would put in a rope of its own.
    if (!config.has("rope_parameters")) config.report(fail("rope_parameters is missing"));
    describe_rope(config, context_length, model, {.base = 1e6, .section = "full_attention"});
    if (config.text("use_bidirectional_attention", "") == "all") config.refuse("use_bidirectional_attention");

    const uint32_t sharing = config.index("num_kv_shared_layers", 0);
    model.set("attention.shared_kv_layers", sharing);
    model.set("embedding_length_per_layer_input", config.index("hidden_size_per_layer_input", block_input_width));
    if (config.flag("use_double_wide_mlp", false)) {
        std::vector<uint32_t> widths(slides.size(), config.count("intermediate_size"));
        std::fill_n(widths.rbegin(), std::min<size_t>(sharing, widths.size()), 2 * config.count("intermediate_size"));
        model.set("feed_forward_length", widths);
    }
    if (!config.flag("enable_moe_block", false)) return;
    model.set("expert_count", config.count("num_experts"));
    model.set("expert_used_count", config.count("top_k_experts"));
    model.set(
        "expert_feed_forward_length",
        config.count(config.has("expert_intermediate_size") ? "expert_intermediate_size" : "moe_intermediate_size"));
}

void describe_gemma4(const Config& config, Description& model) { describe_any_gemma4(config, 512, 256, model); }
void describe_gemma4_unified(const Config& config, Description& model) { describe_any_gemma4(config, 1024, 0, model); }

constexpr Family gemma_table[] = {
    {"gemma3_text", "gemma3", "model.", describe_gemma3, gemma3_rules, decoder_rules},
    {"gemma4_text", "gemma4", "model.", describe_gemma4, gemma4_rules, decoder_rules},
    {"gemma4_unified_text", "gemma4", "model.", describe_gemma4_unified, gemma4_rules, decoder_rules},
};

}  // namespace

std::span<const Family> gemma_families() { return gemma_table; }

}  // namespace skiff::hf
