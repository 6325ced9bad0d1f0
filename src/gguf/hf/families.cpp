#include <algorithm>

#include "gguf/hf/decoder.h"

namespace skiff::hf {
namespace {

using enum Transform;

constexpr TensorRule llama_rules[] = {
    {"layers.#.self_attn.q_proj", "blk.#.attn_q", interleave_heads},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k", interleave_heads},
};

// transformers 5 may write its own names in place of the checkpoint's.
constexpr TensorRule mixtral_rules[] = {
    {"layers.#.self_attn.q_proj", "blk.#.attn_q", interleave_heads},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k", interleave_heads},
    {"layers.#.block_sparse_moe.gate", "blk.#.ffn_gate_inp", widen},
    {"layers.#.block_sparse_moe.experts", "blk.#.", experts},
    {"layers.#.mlp.gate", "blk.#.ffn_gate_inp", widen},
    {"layers.#.mlp.experts", "blk.#.", experts},
};

constexpr TensorRule phi3_rules[] = {
    {"layers.#.self_attn.qkv_proj", "blk.#.attn_qkv"},
    {"layers.#.mlp.gate_up_proj", "blk.#.ffn_up"},
};

constexpr TensorRule qwen2_rules[] = {
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k"},
};

constexpr TensorRule qwen3_rules[] = {
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},      {"layers.#.self_attn.k_proj", "blk.#.attn_k"},
    {"layers.#.self_attn.q_norm", "blk.#.attn_q_norm"}, {"layers.#.self_attn.k_norm", "blk.#.attn_k_norm"},
    {"layers.#.mlp.gate", "blk.#.ffn_gate_inp", widen}, {"layers.#.mlp.experts", "blk.#.", experts},
};

// They come before decoder_rules, one of which they overrule.
constexpr TensorRule gpt_oss_rules[] = {
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k"},
    {"layers.#.self_attn.sinks", "blk.#.attn_sinks.weight"},
    {"layers.#.post_attention_layernorm", "blk.#.post_attention_norm"},
    {"layers.#.mlp.router", "blk.#.ffn_gate_inp", widen},
    {"layers.#.mlp.experts", "blk.#.", interleaved_experts},
};

constexpr TensorRule gpt2_rules[] = {
    {"wte", "token_embd"},
    {"wpe", "position_embd", widen},
    {"ln_f", "output_norm"},
    {"lm_head", "output"},
    {"h.#.ln_1", "blk.#.attn_norm"},
    {"h.#.attn.c_attn", "blk.#.attn_qkv", transpose},
    {"h.#.attn.c_proj", "blk.#.attn_output", transpose},
    {"h.#.attn.bias", "", drop},
    {"h.#.attn.masked_bias", "", drop},
    {"h.#.ln_2", "blk.#.ffn_norm"},
    {"h.#.mlp.c_fc", "blk.#.ffn_up", transpose},
    {"h.#.mlp.c_proj", "blk.#.ffn_down", transpose},
};

constexpr TensorRule bert_rules[] = {
    {"embeddings.word_embeddings", "token_embd"},
    {"embeddings.position_embeddings", "position_embd", widen},
    {"embeddings.token_type_embeddings", "token_types", widen},
    {"embeddings.LayerNorm", "token_embd_norm"},
    {"embeddings.position_ids", "", drop},
    {"encoder.layer.#.attention.self.query", "blk.#.attn_q"},
    {"encoder.layer.#.attention.self.key", "blk.#.attn_k"},
    {"encoder.layer.#.attention.self.value", "blk.#.attn_v"},
    {"encoder.layer.#.attention.output.dense", "blk.#.attn_output"},
    {"encoder.layer.#.attention.output.LayerNorm", "blk.#.attn_output_norm"},
    {"encoder.layer.#.intermediate.dense", "blk.#.ffn_up"},
    {"encoder.layer.#.output.dense", "blk.#.ffn_down"},
    {"encoder.layer.#.output.LayerNorm", "blk.#.layer_output_norm"},
    {"pooler.dense", "cls"},
    {"classifier", "cls.output"},
    // The heads of pre-training.
    {"cls.predictions", "", drop},
    {"cls.predictions.decoder", "", drop},
    {"cls.predictions.transform.dense", "", drop},
    {"cls.predictions.transform.LayerNorm", "", drop},
    {"cls.seq_relationship", "", drop},
};

// Returns the context length.
uint32_t describe_decoder(const Config& config, const DecoderDefaults& defaults, Description& model,
                          const RopeOptions& rope = {}) {
    const uint32_t context_length = describe_sizes(config, defaults, model);
    require_activation(config, "hidden_act", {"silu", "swish"});
    describe_rope(config, context_length, model, rope);
    return context_length;
}

// A window that covers the whole context hides nothing.
void refuse_window(const Config& config, uint32_t context_length) {
    const uint32_t window = config.is_null("sliding_window") ? context_length : config.count("sliding_window", 4096);
    if (window < context_length)
        config.report(fail("a sliding_window of {} in a context of {} is not supported", window, context_length));
}

void describe_llama(const Config& config, Description& model) { describe_decoder(config, {2048}, model); }

void describe_mistral(const Config& config, Description& model) {
    const uint32_t context_length = describe_decoder(config, {131072}, model);
    const int64_t sliding =
        config.has("layer_types") ? std::ranges::count(read_layer_types(config, model.layers), 1u) : model.layers;
    if (sliding == 0 || config.is_null("sliding_window")) return;
    if (sliding < model.layers) return refuse_window(config, context_length);
    model.set("attention.sliding_window", config.count("sliding_window", 4096));
}

void describe_ministral3(const Config& config, Description& model) {
    describe_decoder(config, {262144, 128, 1e-5}, model);
    if (config.has("sliding_window")) model.set("attention.sliding_window", config.count("sliding_window"));
}

void describe_phi3(const Config& config, Description& model) {
    describe_decoder(config, {.context_length = 4096, .epsilon = 1e-5}, model, {.partial = true});
    if (config.has("sliding_window")) model.set("attention.sliding_window", config.count("sliding_window"));
}

void describe_qwen(const Config& config, const DecoderDefaults& defaults, Description& model) {
    const uint32_t context_length = describe_decoder(config, defaults, model);
    if (!config.flag("use_sliding_window", false)) return;
    const std::vector<std::string> types = config.texts("layer_types");
    const bool any_layer_slides = types.empty() ? config.index("max_window_layers", 28) < model.layers
                                                : std::ranges::count(types, "full_attention") < std::ssize(types);
    if (any_layer_slides) refuse_window(config, context_length);
}

void describe_qwen2(const Config& config, Description& model) { describe_qwen(config, {32768}, model); }
void describe_qwen3(const Config& config, Description& model) { describe_qwen(config, {32768, 128}, model); }

void describe_mixtral(const Config& config, Description& model) {
    describe_decoder(config, {131072}, model);
    if (config.has("sliding_window")) model.set("attention.sliding_window", config.count("sliding_window"));
    describe_experts(config, config.count("intermediate_size"), model);
}

void describe_qwen3_moe(const Config& config, Description& model) {
    const uint32_t context_length = describe_decoder(config, {32768}, model);
    if (config.flag("use_sliding_window", false)) refuse_window(config, context_length);
    describe_experts(config, config.count("moe_intermediate_size"), model);
    model.set("expert_weights_norm", config.flag("norm_topk_prob", false));
}

void describe_gpt_oss(const Config& config, Description& model) {
    // transformers would put in YaRN and a base of its own.
    if (!config.has("rope_scaling") && !config.has("rope_parameters")) config.report(fail("rope_scaling is missing"));
    describe_decoder(config, {131072, 64}, model);
    model.set<float>("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps", 1e-5));
    model.set("attention.sliding_window", config.count("sliding_window", 128));
    if (config.has("layer_types"))
        model.set("attention.sliding_window_pattern", read_layer_types(config, model.layers));
    describe_experts(config, config.count("intermediate_size"), model);
    model.set<float>("swiglu_clamp_exp", config.number("swiglu_limit", 7));
    if (config.number("swiglu_alpha", 1.702) != 1.702) config.refuse("swiglu_alpha");
}

void describe_gpt2(const Config& config, Description& model) {
    const uint32_t width = config.count("n_embd");
    model.layers = config.count("n_layer");
    model.tied_embeddings = config.flag("tie_word_embeddings", true);
    model.set("vocab_size", config.count("vocab_size"));
    model.set("context_length", config.count("n_positions", 1024));
    model.set("embedding_length", width);
    model.set("block_count", model.layers);
    model.set("feed_forward_length", config.count("n_inner", 4 * width));
    model.set("attention.head_count", config.count("n_head"));
    model.set<float>("attention.layer_norm_epsilon", config.number("layer_norm_epsilon", 1e-5));
    require_activation(config, "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
    if (!config.flag("scale_attn_weights", true)) config.refuse("scale_attn_weights");
    for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
        if (config.flag(key, false)) config.refuse(key);
    }
}

void describe_bert(const Config& config, Description& model) {
    model.layers = config.count("num_hidden_layers");
    model.may_lack_output = true;
    model.set("vocab_size", config.count("vocab_size"));
    model.set("context_length", config.count("max_position_embeddings", 512));
    model.set("embedding_length", config.count("hidden_size"));
    model.set("block_count", model.layers);
    model.set("feed_forward_length", config.count("intermediate_size"));
    model.set("hidden_activation", config.text("hidden_act", "gelu"));
    model.set("attention.head_count", config.count("num_attention_heads"));
    model.set<float>("attention.layer_norm_epsilon", config.number("layer_norm_eps", 1e-12));
    model.set("attention.causal", false);
    if (config.text("position_embedding_type", "absolute") != "absolute") config.refuse("position_embedding_type");
    if (config.flag("is_decoder", false)) config.refuse("is_decoder");
}

constexpr Family known_families[] = {
    {"bert", "bert", "bert.", describe_bert, bert_rules},
    {"gpt2", "gpt2", "transformer.", describe_gpt2, gpt2_rules},
    {"gpt_oss", "gpt-oss", "model.", describe_gpt_oss, gpt_oss_rules, decoder_rules},
    {"llama", "llama", "model.", describe_llama, decoder_rules, llama_rules},
    {"ministral", "llama", "model.", describe_mistral, decoder_rules, llama_rules},
    {"ministral3", "mistral3", "model.", describe_ministral3, decoder_rules, llama_rules},
    {"mistral", "llama", "model.", describe_mistral, decoder_rules, llama_rules},
    {"mixtral", "llama", "model.", describe_mixtral, decoder_rules, mixtral_rules},
    {"phi3", "phi3", "model.", describe_phi3, decoder_rules, phi3_rules},
    {"qwen2", "qwen2", "model.", describe_qwen2, decoder_rules, qwen2_rules},
    {"qwen3", "qwen3", "model.", describe_qwen3, decoder_rules, qwen3_rules},
    {"qwen3_moe", "qwen3moe", "model.", describe_qwen3_moe, decoder_rules, qwen3_rules},
};

}  // namespace

std::vector<Family> families() {
    std::vector<Family> all(std::begin(known_families), std::end(known_families));
    for (const auto more : {gemma_families(), latent_families(), recurrent_families()})
        all.insert(all.end(), more.begin(), more.end());
    std::ranges::sort(all, {}, &Family::model_type);
    return all;
}

}  // namespace skiff::hf
