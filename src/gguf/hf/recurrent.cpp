// The types with Mamba or Gated Delta Net layers.
#include <algorithm>
#include <cstring>

#include "base/numeric.h"
#include "gguf/hf/convert.h"
#include "gguf/hf/decoder.h"
#include "gguf/hf/ngrams.h"

namespace skiff::hf {
namespace {

using enum Transform;

constexpr TensorRule mamba_rules[] = {
    {"embeddings", "token_embd"},
    {"embedding", "token_embd"},
    {"norm_f", "output_norm"},
    {"lm_head", "output"},
    {"layers.#.norm", "blk.#.attn_norm"},
    {"layers.#.mixer.in_proj", "blk.#.ssm_in"},
    {"layers.#.mixer.conv1d", "blk.#.ssm_conv1d", depthwise},
    {"layers.#.mixer.x_proj", "blk.#.ssm_x"},
    {"layers.#.mixer.dt_proj", "blk.#.ssm_dt"},
    {"layers.#.mixer.dt_bias", "blk.#.ssm_dt.bias"},
    {"layers.#.mixer.A_log", "blk.#.ssm_a", negative_exp},
    {"layers.#.mixer.D", "blk.#.ssm_d"},
    {"layers.#.mixer.norm", "blk.#.ssm_norm"},
    {"layers.#.mixer.out_proj", "blk.#.ssm_out"},
};

// They come before decoder_rules, whose norms they overrule.
constexpr TensorRule hybrid_rules[] = {
    {"norm", "output_norm", plus_one},
    {"layers.#.input_layernorm", "blk.#.attn_norm", plus_one},
    {"layers.#.post_attention_layernorm", "blk.#.post_attention_norm", plus_one},
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k"},
    {"layers.#.self_attn.q_norm", "blk.#.attn_q_norm", plus_one},
    {"layers.#.self_attn.k_norm", "blk.#.attn_k_norm", plus_one},
    {"layers.#.linear_attn.in_proj_qkvz", "blk.#.ssm_in"},
    {"layers.#.linear_attn.in_proj_qkv", "blk.#.attn_qkv"},
    {"layers.#.linear_attn.in_proj_z", "blk.#.attn_gate"},
    {"layers.#.linear_attn.in_proj_ba", "blk.#.ssm_ba"},
    {"layers.#.linear_attn.in_proj_b", "blk.#.ssm_beta"},
    {"layers.#.linear_attn.in_proj_a", "blk.#.ssm_alpha"},
    {"layers.#.linear_attn.conv1d", "blk.#.ssm_conv1d", depthwise},
    {"layers.#.linear_attn.dt_bias", "blk.#.ssm_dt.bias"},
    {"layers.#.linear_attn.A_log", "blk.#.ssm_a", negative_exp},
    {"layers.#.linear_attn.norm", "blk.#.ssm_norm"},
    {"layers.#.linear_attn.out_proj", "blk.#.ssm_out"},
    {"layers.#.mlp.gate", "blk.#.ffn_gate_inp", widen},
    {"layers.#.mlp.experts", "blk.#.", experts},
    {"layers.#.mlp.shared_expert_gate", "blk.#.ffn_gate_inp_shexp", widen},
    {"layers.#.mlp.shared_expert.gate_proj", "blk.#.ffn_gate_shexp"},
    {"layers.#.mlp.shared_expert.up_proj", "blk.#.ffn_up_shexp"},
    {"layers.#.mlp.shared_expert.down_proj", "blk.#.ffn_down_shexp"},
    // Qwen4
    {"hyper_connection_mixer.hc_norm", "output_hc_norm", plus_one},
    {"hyper_connection_mixer.input_mix_weight_down", "output_hc_down"},
    {"hyper_connection_mixer.input_mix_weight_up", "output_hc_up"},
    {"layers.#.attn_hyper_connection.hc_norm", "blk.#.hc_attn_norm", plus_one},
    {"layers.#.attn_hyper_connection.input_mix_weight_down", "blk.#.hc_attn_down"},
    {"layers.#.attn_hyper_connection.input_mix_weight_up", "blk.#.hc_attn_up"},
    {"layers.#.attn_hyper_connection.block_inject_weight", "blk.#.hc_attn_inject"},
    {"layers.#.mlp_hyper_connection.hc_norm", "blk.#.hc_ffn_norm", plus_one},
    {"layers.#.mlp_hyper_connection.input_mix_weight_down", "blk.#.hc_ffn_down"},
    {"layers.#.mlp_hyper_connection.input_mix_weight_up", "blk.#.hc_ffn_up"},
    {"layers.#.mlp_hyper_connection.block_inject_weight", "blk.#.hc_ffn_inject"},
    {"layers.#.self_attn.indexer.index_qk_proj", "blk.#.indexer.qk_proj"},
    {"layers.#.self_attn.indexer.q_layernorm", "blk.#.indexer.q_norm", plus_one},
    {"layers.#.self_attn.indexer.k_layernorm", "blk.#.indexer.k_norm", plus_one},
    {"layers.#.ple.key_proj", "blk.#.ple_key"},
    {"layers.#.ple.value_proj", "blk.#.ple_value"},
    {"layers.#.ple.norm_key", "blk.#.ple_norm_key", plus_one},
    {"layers.#.ple.norm_query", "blk.#.ple_norm_query", plus_one},
    {"layers.#.ple.norm_conv", "blk.#.ple_norm_conv", plus_one},
    {"layers.#.ple.conv1d", "blk.#.ple_conv1d", depthwise},
    // The prediction head
    {"layers.#.eh_proj", "blk.#.nextn.eh_proj"},
    {"layers.#.pre_fc_norm_embedding", "blk.#.nextn.enorm", plus_one},
    {"layers.#.pre_fc_norm_hidden", "blk.#.nextn.hnorm", plus_one},
    {"layers.#.norm", "blk.#.nextn.shared_head_norm", plus_one},
    {"layers.#.hyper_connection_mixer.hc_norm", "blk.#.nextn.hc_head_norm", plus_one},
    {"layers.#.hyper_connection_mixer.input_mix_weight_down", "blk.#.nextn.hc_head_down"},
    {"layers.#.hyper_connection_mixer.input_mix_weight_up", "blk.#.nextn.hc_head_up"},
};

uint32_t inner_width(const Config& config, int64_t first, int64_t second) {
    if (first * second > INT32_MAX) config.report(fail("an inner size of {} x {} is too large", first, second));
    return static_cast<uint32_t>(first * second);
}

void describe_mixers(const Config& config, bool tied_embeddings, uint32_t state_size, Description& model) {
    constexpr uint32_t any_length = 1 << 20;  // nothing in these models depends on a position
    require_activation(config, "hidden_act", {"silu", "swish"});
    model.layers = config.count("num_hidden_layers");
    model.tied_embeddings = config.flag("tie_word_embeddings", tied_embeddings);
    model.set("vocab_size", config.count("vocab_size"));
    model.set("context_length", any_length);
    model.set("embedding_length", config.count("hidden_size"));
    model.set("block_count", model.layers);
    model.set<float>("attention.layer_norm_rms_epsilon", config.number("layer_norm_epsilon", 1e-5));
    model.set("ssm.conv_kernel", config.count("conv_kernel", 4));
    model.set("ssm.state_size", config.count("state_size", state_size));
}

void describe_mamba(const Config& config, Description& model) {
    describe_mixers(config, true, 16, model);
    const uint32_t width = config.count("hidden_size");
    const auto usual_rank = static_cast<uint32_t>(ceil_div(width, 16));
    // Falcon Mamba's `expand` disagrees with its weights.
    model.set("ssm.inner_size",
              config.count("intermediate_size", inner_width(config, config.count("expand", 2), width)));
    model.set("ssm.time_step_rank",
              config.equals("time_step_rank", R"("auto")") ? usual_rank : config.count("time_step_rank", usual_rank));
}

void describe_falcon_mamba(const Config& config, Description& model) {
    describe_mamba(config, model);
    model.set("ssm.dt_b_c_rms", true);
    model.set<float>("ssm.dt_b_c_rms_epsilon", config.number("mixer_rms_eps", 1e-6));
}

void describe_mamba2(const Config& config, Description& model) {
    describe_mixers(config, false, 128, model);
    const uint32_t heads = config.count("num_heads", 128), groups = config.count("n_groups", 8);
    model.set("ssm.inner_size", inner_width(config, heads, config.count("head_dim", 64)));
    model.set("ssm.time_step_rank", heads);
    model.set("ssm.group_count", groups);
    if (config.has("time_step_limit") && !config.equals("time_step_limit", R"([0, {"__float__": "Infinity"}])"))
        config.refuse("time_step_limit");
    model.rearrange = [groups](StoredTensor tensor) -> Result<StoredTensor> {
        if (tensor.name.ends_with(".ssm_norm.weight") && tensor.elements() % groups == 0)
            tensor.shape = {groups, tensor.elements() / groups};
        if (tensor.name.ends_with(".ssm_a") || tensor.name.ends_with(".ssm_d")) tensor.shape = {tensor.elements(), 1};
        return tensor;
    };
}

struct ValueHeads {
    int64_t count, groups, size;
};

// transformers has the value heads of one key head side by side, and GGUF's Qwen3.5 deals them out in turn. Each head
// has `size` indices of the axis, and the heads come last in it.
Result<StoredTensor> deal_heads(const StoredTensor& tensor, size_t axis, const ValueHeads& heads) {
    if (axis >= tensor.shape.size() || tensor.shape[axis] < heads.count * heads.size)
        return fail("tensor {} is too small for {} heads of {}", tensor.name, heads.count, heads.size);
    const int64_t all_bytes = tensor.byte_size(), line_bytes = axis == 0 ? all_bytes : all_bytes / tensor.shape[0];
    const int64_t head_bytes = line_bytes / tensor.shape[axis] * heads.size;
    return followed_by(tensor, tensor, [=](const std::byte* from, std::byte* to) {
        for (int64_t line = 0; line < all_bytes; line += line_bytes) {
            const int64_t first = line + line_bytes - heads.count * head_bytes;
            std::memcpy(to + line, from + line, first - line);
            for (int64_t head = 0; head < heads.count; head++) {
                const int64_t source = head % heads.groups * (heads.count / heads.groups) + head / heads.groups;
                std::memcpy(to + first + head * head_bytes, from + first + source * head_bytes, head_bytes);
            }
        }
    });
}

Result<StoredTensor> deal_value_heads(const StoredTensor& tensor, const ValueHeads& heads) {
    const auto is_one_of = [&](std::initializer_list<std::string_view> ends) {
        return std::ranges::any_of(ends, [&](std::string_view end) { return tensor.name.ends_with(end); });
    };
    if (is_one_of({".attn_qkv.weight", ".attn_gate.weight", ".ssm_conv1d.weight"})) return deal_heads(tensor, 0, heads);
    if (is_one_of({".ssm_alpha.weight", ".ssm_beta.weight", ".ssm_dt.bias", ".ssm_a"}))
        return deal_heads(tensor, 0, {heads.count, heads.groups, 1});
    return is_one_of({".ssm_out.weight"}) ? deal_heads(tensor, 1, heads) : tensor;
}

struct HybridAttention {
    double rope_share = 0.25;
    std::string_view layer_type = "full_attention";
};

std::vector<uint32_t> read_recurrent_layers(const Config& config, uint32_t layers, std::string_view attending_type) {
    constexpr uint32_t most_listed = 1 << 16;
    if (config.has("layer_types")) return read_layer_types(config, layers, "linear_attention", attending_type);
    const uint32_t period = config.count("full_attention_interval", 4);
    std::vector<uint32_t> marks;
    for (uint32_t count = 1; count <= std::min(layers, most_listed); count++) marks.push_back(count % period != 0);
    return marks;
}

// How many pairs turn with each axis of an image. Text does not depend on it, but llama.cpp requires it.
void describe_rope_sections(const Config& config, Description& model) {
    const Config rope = rope_section(config);
    std::vector<uint32_t> sections =
        rope.has("mrope_section") ? rope.indices("mrope_section") : std::vector{11u, 11u, 10u};
    sections.resize(4);
    model.set("rope.dimension_sections", std::vector<int32_t>(sections.begin(), sections.end()));
}

ValueHeads describe_hybrid(const Config& config, std::optional<uint32_t> hidden_width, Description& model,
                           const HybridAttention& attention = {}) {
    const uint32_t context_length =
        describe_sizes(config, {.context_length = 32768, .head_size = 256, .hidden_width = hidden_width}, model);
    require_activation(config, "hidden_act", {"silu", "swish"});
    describe_rope(config, context_length, model, {.partial = true, .share = attention.rope_share});
    const std::vector<uint32_t> recurrent = read_recurrent_layers(config, model.layers, attention.layer_type);
    model.set("attention.recurrent_layers", recurrent);
    // For readers that know only a period.
    model.set<uint32_t>("full_attention_interval", std::ranges::find(recurrent, 0) - recurrent.begin() + 1);
    model.head = {"mtp.", "layers.0.", {"fc"}};

    const uint32_t heads = config.count("linear_num_value_heads", 32),
                   groups = config.count("linear_num_key_heads", 16);
    const uint32_t value_size = config.count("linear_value_head_dim", 128);
    if (heads % groups != 0) config.report(fail("{} linear value heads cannot share {} key heads", heads, groups));
    model.set("ssm.conv_kernel", config.count("linear_conv_kernel_dim", 4));
    model.set("ssm.state_size", config.count("linear_key_head_dim", 128));
    model.set("ssm.inner_size", inner_width(config, heads, value_size));
    model.set("ssm.time_step_rank", heads);
    model.set("ssm.group_count", groups);
    return {heads, groups, value_size};
}

// Which blocks are dense follows from their tensors.
ValueHeads describe_hybrid_with_experts(const Config& config, Description& model,
                                        const HybridAttention& attention = {}) {
    const uint32_t shared_width = config.count("shared_expert_intermediate_size", 512);
    describe_experts(config, config.count("moe_intermediate_size", 512), model);
    model.set("expert_shared_feed_forward_length", shared_width);
    return describe_hybrid(config, shared_width, model, attention);
}

void deal_out(const ValueHeads& heads, Description& model) {
    if (heads.count > heads.groups)
        model.rearrange = [heads](const StoredTensor& tensor) { return deal_value_heads(tensor, heads); };
}

void describe_qwen3_next(const Config& config, Description& model) {
    describe_hybrid_with_experts(config, model);
    model.set("expert_weights_norm", config.flag("norm_topk_prob", true));
}

void describe_qwen3_5(const Config& config, Description& model) {
    deal_out(describe_hybrid(config, {}, model), model);
    describe_rope_sections(config, model);
}

void describe_qwen3_5_moe(const Config& config, Description& model) {
    deal_out(describe_hybrid_with_experts(config, model), model);
    describe_rope_sections(config, model);
}

// The indexer's queries, and then its one key.
Result<std::vector<StoredTensor>> divide_indexer(const StoredTensor& tensor, int64_t key_rows) {
    constexpr std::string_view joined = "qk_proj.weight";
    if (!tensor.name.ends_with(joined)) return std::vector<StoredTensor>();
    if (tensor.shape.size() != 2 || tensor.shape[0] <= key_rows)
        return fail("tensor {} is no matrix of more than {} rows", tensor.name, key_rows);
    const std::string stem = tensor.name.substr(0, tensor.name.size() - joined.size());
    const int64_t query_rows = tensor.shape[0] - key_rows;
    std::vector parts = {rows_of_runs(tensor, stem + "q_proj.weight", 1, 0, query_rows),
                         rows_of_runs(tensor, stem + "k_proj.weight", 1, query_rows, key_rows)};
    for (StoredTensor& part : parts) part.shape.erase(part.shape.begin());
    return parts;
}

void describe_qwen4_exp(const Config& config, Description& model) {
    constexpr std::string_view attending_type = "indexed_attention";
    deal_out(describe_hybrid_with_experts(config, model, {1, attending_type}), model);
    describe_rope_sections(config, model);
    model.set("expert_weights_norm", config.flag("norm_topk_prob", true));
    model.set("ssm.output_gate", config.text("output_gate_type", "silu"));
    model.set("hyper_connection.count", config.count("hc_count", 4));
    model.set("hyper_connection.low_rank", config.count("hc_lowrank", 320));
    if (config.count("indexer_kv_heads") != 1) config.refuse("indexer_kv_heads");
    model.set("attention.indexer.head_count", config.count("indexer_n_heads"));
    model.set("attention.indexer.key_length", config.count("indexer_head_dim"));
    model.set("attention.indexer.top_k", config.count("indexer_budget"));
    const uint32_t ratio = config.count("indexer_compress_ratio");
    std::vector<uint32_t> ratios = read_recurrent_layers(config, model.layers, attending_type);
    for (uint32_t& entry : ratios) entry = entry ? 0 : ratio;
    model.set("attention.compress_ratios", ratios);
    model.divide = [key_rows = config.count("indexer_head_dim")](const StoredTensor& tensor) {
        return divide_indexer(tensor, key_rows);
    };
    model.head = {"mtp.", "layers.0.", {"fc_embedding", "fc_hidden"}, ratio};
    describe_ngrams(config, model);
}

constexpr Family recurrent_table[] = {
    {"falcon_mamba", "mamba", "backbone.", describe_falcon_mamba, mamba_rules},
    {"mamba", "mamba", "backbone.", describe_mamba, mamba_rules},
    {"mamba2", "mamba2", "backbone.", describe_mamba2, mamba_rules},
    {"qwen3_5_moe_text", "qwen35moe", "model.", describe_qwen3_5_moe, hybrid_rules, decoder_rules},
    {"qwen3_5_text", "qwen35", "model.", describe_qwen3_5, hybrid_rules, decoder_rules},
    {"qwen3_next", "qwen3next", "model.", describe_qwen3_next, hybrid_rules, decoder_rules},
    {"qwen4_exp_text", "qwen4exp", "model.", describe_qwen4_exp, hybrid_rules, decoder_rules},
};

}  // namespace

std::span<const Family> recurrent_families() { return recurrent_table; }

}  // namespace skiff::hf
