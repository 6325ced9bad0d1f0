// What the decoders that descend from Llama share, and those among them that have a file of their own.
#pragma once

#include <initializer_list>
#include <optional>

#include "gguf/hf/family.h"

namespace skiff::hf {

inline constexpr TensorRule decoder_rules[] = {
    {"embed_tokens", "token_embd"},
    {"norm", "output_norm"},
    {"lm_head", "output"},
    {"score", "cls.output"},
    {"layers.#.input_layernorm", "blk.#.attn_norm"},
    {"layers.#.self_attn.v_proj", "blk.#.attn_v"},
    {"layers.#.self_attn.o_proj", "blk.#.attn_output"},
    {"layers.#.self_attn.rotary_emb.inv_freq", "", Transform::drop},
    {"layers.#.post_attention_layernorm", "blk.#.ffn_norm"},
    {"layers.#.mlp.gate_proj", "blk.#.ffn_gate"},
    {"layers.#.mlp.up_proj", "blk.#.ffn_up"},
    {"layers.#.mlp.down_proj", "blk.#.ffn_down"},
};

// transformers' values for keys that a config.json may leave out.
struct DecoderDefaults {
    uint32_t context_length;
    std::optional<uint32_t> head_size;
    double epsilon = 1e-6;
    bool tied_embeddings = false;
    std::optional<uint32_t> heads, key_value_heads, vocabulary, hidden_width;
};

// All but the activation and the rope. Returns the context length.
uint32_t describe_sizes(const Config& config, const DecoderDefaults& defaults, Description& model);
void describe_experts(const Config& config, uint32_t hidden_width, Description& model);
// The first name is the default; the others compute the same function.
void require_activation(const Config& config, const char* key, std::initializer_list<const char*> names);
// 1 for each layer of that kind. All others must have full attention, or be of the `other` kind.
std::vector<uint32_t> read_layer_types(const Config& config, uint32_t layers,
                                       std::string_view kind = "sliding_attention",
                                       std::string_view other = "full_attention");

std::span<const Family> gemma_families();
std::span<const Family> latent_families();
std::span<const Family> recurrent_families();

}  // namespace skiff::hf
