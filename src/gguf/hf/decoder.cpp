#include "gguf/hf/decoder.h"

#include <algorithm>

namespace skiff::hf {

uint32_t describe_sizes(const Config& config, const DecoderDefaults& defaults, Description& model) {
    const uint32_t width = config.count("hidden_size"), heads = config.count("num_attention_heads", defaults.heads);
    const uint32_t context_length = config.count("max_position_embeddings", defaults.context_length);
    model.layers = config.count("num_hidden_layers");
    model.head_size = config.count("head_dim", defaults.head_size.value_or(width / heads));
    model.tied_embeddings = config.flag("tie_word_embeddings", defaults.tied_embeddings);
    model.set("vocab_size", config.count("vocab_size", defaults.vocabulary));
    model.set("context_length", context_length);
    model.set("embedding_length", width);
    model.set("block_count", model.layers);
    model.set("feed_forward_length", config.count("intermediate_size", defaults.hidden_width));
    model.set("attention.head_count", heads);
    model.set("attention.head_count_kv", config.count("num_key_value_heads", defaults.key_value_heads.value_or(heads)));
    model.set("attention.key_length", model.head_size);
    model.set("attention.value_length", model.head_size);
    model.set<float>("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps", defaults.epsilon));
    return context_length;
}

void describe_experts(const Config& config, uint32_t hidden_width, Description& model) {
    model.set("expert_count", config.count(config.has("num_experts") ? "num_experts" : "num_local_experts"));
    model.set("expert_used_count", config.count("num_experts_per_tok"));
    model.set("expert_feed_forward_length", hidden_width);
}

void require_activation(const Config& config, const char* key, std::initializer_list<const char*> names) {
    if (std::ranges::find(names, config.text(key, *names.begin())) == names.end()) config.refuse(key);
}

std::vector<uint32_t> read_layer_types(const Config& config, uint32_t layers, std::string_view kind,
                                       std::string_view other) {
    std::vector<uint32_t> marks;
    for (const std::string& type : config.texts("layer_types")) {
        marks.push_back(type == kind);
        if (!marks.back() && type != "full_attention" && type != other) config.refuse("layer_types");
    }
    if (marks.size() != layers) config.report(fail("layer_types has {} values for {} layers", marks.size(), layers));
    return marks;
}

}  // namespace skiff::hf
