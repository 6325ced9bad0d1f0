// The types with latent attention, and DeepSeek-V4.
#include <algorithm>
#include <cmath>

#include "gguf/hf/convert.h"
#include "gguf/hf/decoder.h"

namespace skiff::hf {
namespace {

using enum Transform;

constexpr uint32_t softmax_scoring = 1, sigmoid_scoring = 2, sqrt_softplus_scoring = 4;
constexpr uint32_t max_prediction_layers = 64, max_listed_layers = 1 << 16;

constexpr TensorRule latent_rules[] = {
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.q_a_proj", "blk.#.attn_q_a"},
    {"layers.#.self_attn.q_a_layernorm", "blk.#.attn_q_a_norm"},
    {"layers.#.self_attn.q_b_proj", "blk.#.attn_q_b"},
    {"layers.#.self_attn.kv_a_proj_with_mqa", "blk.#.attn_kv_a_mqa"},
    {"layers.#.self_attn.kv_a_layernorm", "blk.#.attn_kv_a_norm"},
    {"layers.#.self_attn.kv_b_proj", "blk.#.attn_kv_b"},
    {"layers.#.self_attn.indexer.wq_b", "blk.#.indexer.attn_q_b"},
    {"layers.#.self_attn.indexer.wk", "blk.#.indexer.attn_k"},
    {"layers.#.self_attn.indexer.k_norm", "blk.#.indexer.k_norm"},
    {"layers.#.self_attn.indexer.weights_proj", "blk.#.indexer.proj", widen},
    {"layers.#.mlp.gate", "blk.#.ffn_gate_inp", widen},
    {"layers.#.mlp.gate.e_score_correction_bias", "blk.#.exp_probs_b.bias"},
    {"layers.#.mlp.experts", "blk.#.", experts},
    {"layers.#.mlp.shared_experts.gate_proj", "blk.#.ffn_gate_shexp"},
    {"layers.#.mlp.shared_experts.up_proj", "blk.#.ffn_up_shexp"},
    {"layers.#.mlp.shared_experts.down_proj", "blk.#.ffn_down_shexp"},
    // The prediction head
    {"layers.#.eh_proj", "blk.#.nextn.eh_proj"},
    {"layers.#.enorm", "blk.#.nextn.enorm"},
    {"layers.#.hnorm", "blk.#.nextn.hnorm"},
    {"layers.#.embed_tokens", "blk.#.nextn.embed_tokens"},
    {"layers.#.shared_head.norm", "blk.#.nextn.shared_head_norm"},
    {"layers.#.shared_head.head", "blk.#.nextn.shared_head_head"},
};

// DeepSeek's own names. transformers saves a few under others.
constexpr TensorRule deepseek_v4_rules[] = {
    {"embed", "token_embd"},
    {"embed_tokens", "token_embd"},
    {"norm", "output_norm"},
    {"head", "output"},
    {"lm_head", "output"},
    {"hc_head_fn", "output_hc_fn.weight"},
    {"hc_head.hc_fn", "output_hc_fn.weight"},
    {"hc_head_base", "output_hc_base.weight"},
    {"hc_head.hc_base", "output_hc_base.weight"},
    {"hc_head_scale", "output_hc_scale.weight"},
    {"hc_head.hc_scale", "output_hc_scale.weight"},
    {"layers.#.hc_attn_fn", "blk.#.hc_attn_fn.weight"},
    {"layers.#.hc_attn_base", "blk.#.hc_attn_base.weight"},
    {"layers.#.hc_attn_scale", "blk.#.hc_attn_scale.weight"},
    {"layers.#.hc_ffn_fn", "blk.#.hc_ffn_fn.weight"},
    {"layers.#.hc_ffn_base", "blk.#.hc_ffn_base.weight"},
    {"layers.#.hc_ffn_scale", "blk.#.hc_ffn_scale.weight"},
    {"layers.#.attn_norm", "blk.#.attn_norm"},
    {"layers.#.attn.attn_sink", "blk.#.attn_sinks.weight"},
    {"layers.#.attn.wq_a", "blk.#.attn_q_a"},
    {"layers.#.attn.q_norm", "blk.#.attn_q_a_norm"},
    {"layers.#.attn.wq_b", "blk.#.attn_q_b"},
    {"layers.#.attn.wkv", "blk.#.attn_kv"},
    {"layers.#.attn.kv_norm", "blk.#.attn_kv_a_norm"},
    {"layers.#.attn.norm", "blk.#.attn_kv_a_norm"},
    {"layers.#.attn.wo_a", "blk.#.attn_output_a"},
    {"layers.#.attn.wo_b", "blk.#.attn_output_b"},
    {"layers.#.attn.compressor.wkv", "blk.#.attn_compressor_kv"},
    {"layers.#.attn.compressor.wgate", "blk.#.attn_compressor_gate"},
    {"layers.#.attn.compressor.ape", "blk.#.attn_compressor_ape.weight"},
    {"layers.#.attn.compressor.norm", "blk.#.attn_compressor_norm"},
    {"layers.#.attn.indexer.compressor.wkv", "blk.#.indexer_compressor_kv"},
    {"layers.#.attn.indexer.compressor.wgate", "blk.#.indexer_compressor_gate"},
    {"layers.#.attn.indexer.compressor.ape", "blk.#.indexer_compressor_ape.weight"},
    {"layers.#.attn.indexer.compressor.norm", "blk.#.indexer_compressor_norm"},
    {"layers.#.attn.indexer.wq_b", "blk.#.indexer.attn_q_b"},
    {"layers.#.attn.indexer.weights_proj", "blk.#.indexer.proj", widen},
    {"layers.#.ffn_norm", "blk.#.ffn_norm"},
    {"layers.#.ffn.gate.weight", "blk.#.ffn_gate_inp.weight", widen},
    {"layers.#.ffn.gate.bias", "blk.#.exp_probs_b.bias"},
    {"layers.#.ffn.gate.tid2eid", "blk.#.ffn_gate_tid2eid.weight", indices},
    {"layers.#.ffn.experts", "blk.#.", experts},
    {"layers.#.ffn.shared_experts.w1", "blk.#.ffn_gate_shexp"},
    {"layers.#.ffn.shared_experts.w3", "blk.#.ffn_up_shexp"},
    {"layers.#.ffn.shared_experts.w2", "blk.#.ffn_down_shexp"},
    // The prediction head
    {"layers.#.eh_proj", "blk.#.nextn.eh_proj"},
    {"layers.#.enorm", "blk.#.nextn.enorm"},
    {"layers.#.hnorm", "blk.#.nextn.hnorm"},
    {"layers.#.norm", "blk.#.nextn.shared_head_norm"},
    {"layers.#.hc_head_fn", "blk.#.nextn.hc_head_fn.weight"},
    {"layers.#.hc_head_base", "blk.#.nextn.hc_head_base.weight"},
    {"layers.#.hc_head_scale", "blk.#.nextn.hc_head_scale.weight"},
    {"layers.#.emb.tok_emb", "", drop},
    {"layers.#.head", "", drop},
};

uint32_t value_size(const Config& config) {
    return config.count("v_head_dim", config.count("hidden_size") / config.count("num_attention_heads"));
}

void describe_latent(const Config& config, const DecoderDefaults& defaults, Description& model) {
    const uint32_t context_length = describe_sizes(config, defaults, model);
    require_activation(config, "hidden_act", {"silu", "swish"});
    model.head_size = config.count("qk_rope_head_dim");
    model.set("attention.key_length", config.count("qk_nope_head_dim") + model.head_size);
    model.set("attention.value_length", value_size(config));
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

void describe_routed_experts(const Config& config, uint32_t scoring, Description& model) {
    model.set("expert_gating_func", scoring);
    model.set("expert_count", config.count("n_routed_experts"));
    model.set("expert_used_count", config.count("num_experts_per_tok"));
    model.set("expert_feed_forward_length", config.count("moe_intermediate_size"));
    model.set<float>("expert_weights_scale", config.number("routed_scaling_factor"));
}

void describe_indexer(const Config& config, Description& model) {
    model.set("attention.indexer.head_count", config.count("index_n_heads"));
    model.set("attention.indexer.key_length", config.count("index_head_dim"));
    model.set("attention.indexer.top_k", config.count("index_topk"));
}

// GGUF gives the cache's sizes as those of one head, and has the keys' and the values' matrices apart.
void describe_absorbed(const Config& config, Description& model) {
    const uint32_t heads = config.count("num_attention_heads"), rank = config.count("kv_lora_rank");
    const uint32_t plain = config.count("qk_nope_head_dim"), value = value_size(config);
    model.set("attention.head_count_kv", uint32_t{1});
    model.set("attention.key_length", rank + model.head_size);
    model.set("attention.value_length", rank);
    model.set("attention.key_length_mla", plain + model.head_size);
    model.set("attention.value_length_mla", value);
    model.divide = [=](const StoredTensor& tensor) -> Result<std::vector<StoredTensor>> {
        constexpr std::string_view joined = "attn_kv_b.weight";
        if (!tensor.name.ends_with(joined)) return std::vector<StoredTensor>();
        if (tensor.shape.size() != 2 || tensor.shape[0] % heads != 0 ||
            tensor.shape[0] / heads != int64_t{plain} + value)
            return fail("tensor {} is no matrix of {} heads of {} and {} rows", tensor.name, heads, plain, value);
        const std::string block = tensor.name.substr(0, tensor.name.size() - joined.size());
        return std::vector{transposed(rows_of_runs(tensor, block + "attn_k_b.weight", heads, 0, plain)),
                           rows_of_runs(tensor, block + "attn_v_b.weight", heads, plain, value)};
    };
}

uint32_t leading_dense_layers(const Config& config) {
    const std::vector<std::string> types = config.texts("mlp_layer_types");
    if (types.empty()) return config.index("first_k_dense_replace", 0);
    return std::ranges::find(types, "sparse") - types.begin();
}

void describe_mixture(const Config& config, const DecoderDefaults& defaults, uint32_t scoring, Description& model) {
    describe_latent(config, defaults, model);
    describe_absorbed(config, model);
    model.set("leading_dense_block_count", leading_dense_layers(config));
    if (!config.flag("rope_interleave", true)) config.refuse("rope_interleave");
    if (const char* name = scoring == sigmoid_scoring ? "sigmoid" : "softmax";
        config.text("scoring_func", name) != name)
        config.refuse("scoring_func");
    describe_routed_experts(config, scoring, model);
    model.set("expert_shared_count", config.index("n_shared_experts", 0));
    const uint32_t predicting = std::min(config.index("num_nextn_predict_layers", 0), max_prediction_layers);
    if (predicting > 0) model.head = {fmt::format("layers.{}.", model.layers), "", {"eh_proj"}};
    for (uint32_t layer = 1; layer < predicting; layer++)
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

void describe_deepseek_v32(const Config& config, Description& model) {
    describe_mixture(config, {163840}, sigmoid_scoring, model);
    describe_groups(config, model);
    describe_indexer(config, model);
}

// A layer has an indexer, or shares the last one's choice. Folders list that, spell it in letters, or give a period.
std::vector<uint32_t> read_indexer_types(const Config& config, uint32_t layers) {
    std::vector<uint32_t> types;
    for (const std::string& type : config.texts("indexer_types")) {
        if (type != "full" && type != "shared") config.refuse("indexer_types");
        types.push_back(type == "full");
    }
    if (!types.empty()) return types;
    for (const char letter : config.text("index_topk_pattern", "")) {
        if (letter != 'F' && letter != 'S') config.refuse("index_topk_pattern");
        types.push_back(letter == 'F');
    }
    if (!types.empty()) return types;
    const uint32_t period = std::max(config.index("index_topk_freq", 1), 1u);
    const uint32_t leading = config.index("index_skip_topk_offset", 2);
    for (uint32_t count = 1; count <= std::min(layers, max_listed_layers); count++)
        types.push_back(count <= leading || (count - leading) % period == 0);
    return types;
}

void describe_glm_moe_dsa(const Config& config, Description& model) {
    describe_glm4_moe_lite(config, model);
    describe_indexer(config, model);
    if (!config.flag("indexer_rope_interleave", true)) config.refuse("indexer_rope_interleave");
    model.set("attention.indexer.types", read_indexer_types(config, model.layers));
}

void describe_mistral4(const Config& config, Description& model) {
    describe_mixture(config, {1048576}, softmax_scoring, model);
    describe_groups(config, model);
}

// Folders give each layer's ratio, or its type and each type's ratio.
std::vector<uint32_t> read_compress_ratios(const Config& config) {
    const std::vector<std::string> types = config.texts("layer_types");
    if (types.empty()) return config.indices("compress_ratios");
    const Config rates = config.section("compress_rates");
    std::vector<uint32_t> ratios;
    for (const std::string& type : types) {
        if (type == "sliding_attention")
            ratios.push_back(0);
        else if (type == "compressed_sparse_attention")
            ratios.push_back(config.count("compress_rate_csa", rates.count(type.c_str(), 4)));
        else if (type == "heavily_compressed_attention")
            ratios.push_back(config.count("compress_rate_hca", rates.count(type.c_str(), 128)));
        else
            config.refuse("layer_types");
    }
    return ratios;
}

// One rope is for layers that have only their window, and a stretched one for the others.
void describe_deepseek_v4_ropes(const Config& config, uint32_t context_length, Description& model) {
    const Config both = rope_section(config);
    const bool is_nested = both.has("compress");
    const Config main = both.section("main"), stretched = is_nested ? both.section("compress") : both;
    const double share = std::min(config.number("partial_rotary_factor", 1.0 / 8), 1.0);
    model.head_size = config.count("qk_rope_head_dim", static_cast<uint32_t>(model.head_size * share));
    describe_rope(config, context_length, model, {.section = "compress", .latent = true});
    model.set<float>("rope.freq_base", main.number("rope_theta", config.number("rope_theta", 10000)));
    const double base = config.number("compress_rope_theta", 160000);
    model.set<float>("attention.compress_rope_freq_base", is_nested ? stretched.number("rope_theta", base) : base);

    if (main.text("rope_type", "default") != "default") main.refuse("rope_type");
    if (stretched.has("long_factor")) stretched.refuse("long_factor");
    const bool is_yarn = stretched.text("rope_type", stretched.text("type", "default")) == "yarn";
    if (stretched.number("attention_factor", is_nested && is_yarn ? 0 : 1) != 1) stretched.refuse("attention_factor");
}

void describe_deepseek_v4(const Config& config, Description& model) {
    const uint32_t hidden_width = config.count("moe_intermediate_size");
    const uint32_t context_length = describe_sizes(
        config, {.context_length = 1048576, .head_size = 512, .key_value_heads = 1, .hidden_width = hidden_width},
        model);
    require_activation(config, "hidden_act", {"silu", "swish"});
    describe_deepseek_v4_ropes(config, context_length, model);
    describe_indexer(config, model);
    model.set("attention.q_lora_rank", config.count("q_lora_rank"));
    model.set("attention.sliding_window", config.count("sliding_window", 128));
    model.set("attention.output_group_count", config.count("o_groups"));
    model.set("attention.output_lora_rank", config.count("o_lora_rank"));
    model.set("attention.compress_ratios", read_compress_ratios(config));
    model.set("hyper_connection.count", config.count("hc_mult", 4));
    model.set("hyper_connection.sinkhorn_iterations", config.count("hc_sinkhorn_iters", 20));
    model.set<float>("hyper_connection.epsilon", config.number("hc_eps", 1e-6));

    const std::string scoring = config.text("scoring_func", "sqrtsoftplus");
    if (scoring != "sqrtsoftplus" && scoring != "sigmoid") config.refuse("scoring_func");
    if (!config.flag("norm_topk_prob", true)) config.refuse("norm_topk_prob");
    describe_routed_experts(config, scoring == "sigmoid" ? sigmoid_scoring : sqrt_softplus_scoring, model);
    model.set("expert_shared_count", config.index("n_shared_experts", 1));
    model.set("expert_weights_norm", true);
    model.set<float>("swiglu_clamp_exp", config.number("swiglu_limit", 10));
    const std::vector<std::string> types = config.texts("mlp_layer_types");
    model.set<uint32_t>("hash_layer_count",
                        types.empty() ? config.index("num_hash_layers", 3) : std::ranges::count(types, "hash_moe"));
    model.head = {"mtp.", "0.", {"e_proj", "h_proj"}};
}

constexpr Family latent_table[] = {
    {"deepseek_v2", "deepseek2", "model.", describe_deepseek_v2, latent_rules, decoder_rules},
    {"deepseek_v3", "deepseek2", "model.", describe_deepseek_v3, latent_rules, decoder_rules},
    {"deepseek_v32", "deepseek32", "model.", describe_deepseek_v32, latent_rules, decoder_rules},
    {"deepseek_v4", "deepseek4", "model.", describe_deepseek_v4, deepseek_v4_rules},
    {"glm_moe_dsa", "glm-dsa", "model.", describe_glm_moe_dsa, latent_rules, decoder_rules},
    {"glm4_moe_lite", "deepseek2", "model.", describe_glm4_moe_lite, latent_rules, decoder_rules},
    {"minicpm3", "minicpm3", "model.", describe_minicpm3, latent_rules, decoder_rules},
    {"mistral4", "mistral4", "model.", describe_mistral4, latent_rules, decoder_rules},
};

}  // namespace

std::span<const Family> latent_families() { return latent_table; }

}  // namespace skiff::hf
