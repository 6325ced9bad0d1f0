#include <cmath>

#include "layers/attention.h"
#include "layers/experts.h"
#include "models/families.h"

namespace skiff {
namespace {

float root(int64_t size) { return std::sqrt(static_cast<float>(size)); }

class Gemma4 {
public:
    explicit Gemma4(ModelBuilder& model) : model_(model) {}

    void trace() {
        const Embedding embedding = embed_tokens(model_, width_);
        Value x = graph_.map(Expression::operand(0) * root(width_), {embedding.rows});
        Value block_inputs = block_input_width_ > 0 ? embed_for_blocks(x) : Value{};
        for (int64_t block = 0; block < blocks_ && model_.ok(); block++) {
            prefix_ = block_prefix(block);
            x = graph_.add(x, norm("post_attention_norm", attention(block, norm("attn_norm", x))));
            if (block == blocks_ - 1) x = output_rows(model_, x);
            x = graph_.add(x, norm("post_ffw_norm", feed_forward(block, x)));
            if (block_inputs) x = graph_.add(x, norm("post_norm", gate_input(block, x, block_inputs)));
            if (const std::string scale = prefix_ + "layer_output_scale.weight"; model_.has_tensor(scale))
                x = graph_.map(Expression::operand(0) * Expression::operand(1), {x, model_.vector(scale, 1)});
        }
        output_logits(model_, rms_norm(model_, "output_norm", x, epsilon_), embedding,
                      model_.number("final_logit_softcapping", 0));
    }

private:
    // What the sliding blocks share, or the others.
    struct Kind {
        std::optional<Rotary> rotary;
        CachedHeads latest;
    };

    Value norm(const char* name, const Value& x) { return rms_norm(model_, prefix_ + name, x, epsilon_); }

    // -> [tokens, blocks * block_input_width]: a second, narrow embedding of each token for every block.
    Value embed_for_blocks(const Value& x) {
        const int64_t total = blocks_ * block_input_width_;
        const Value table = model_.matrix("per_layer_token_embd.weight", model_.rows_of("token_embd.weight"), total);
        const Value projected = graph_.view(linear(model_, "per_layer_model_proj", x, total),
                                            {Symbol::tokens, blocks_, block_input_width_});
        // Dividing by the root of the width before the norm is the same as this larger epsilon.
        const Value normed = rms_norm(model_, "per_layer_proj_norm", projected, epsilon_ * static_cast<float>(width_));
        return graph_.map(
            (Expression::operand(0) + Expression::operand(1) * root(block_input_width_)) / root(2),
            {graph_.view(normed, {Symbol::tokens, total}), graph_.gather(table, model_.step(StepInput::tokens))});
    }

    Value gate_input(int64_t block, const Value& x, const Value& block_inputs) {
        Value input = graph_.slice(block_inputs, 1, block * block_input_width_, block_input_width_);
        if (block == blocks_ - 1) input = output_rows(model_, input);
        const Value gate = linear(model_, prefix_ + "inp_gate", x, block_input_width_);
        return linear(model_, prefix_ + "proj", graph_.apply(op::Activation{op::Activation::gelu}, {gate, input}),
                      width_);
    }

    Value attention(int64_t block, const Value& x) {
        const bool slides = block_slides(model_, block, 6);
        Kind& kind = slides ? sliding_ : global_;
        AttentionSettings settings = read_attention_sizes(model_, width_, block);
        if (slides) {
            settings.key_size = model_.size("attention.key_length_swa", settings.key_size);
            settings.value_size = model_.size("attention.value_length_swa", settings.key_size);
            settings.window = model_.size("attention.sliding_window");
        }
        if (!kind.rotary)
            kind.rotary =
                (slides ? read_window_rotary : read_rotary)(model_, RopeSettings::Mode::halves, settings.key_size);
        settings.rotary = kind.rotary;
        settings.head_norm_epsilon = epsilon_;
        settings.scale = 1;

        const auto project = [&](const char* name, int64_t heads, int64_t size) {
            return graph_.view(linear(model_, prefix_ + name, x, heads * size), {Symbol::tokens, heads, size});
        };
        const Value queries = position_heads(model_, prefix_ + "attn_q_norm",
                                             project("attn_q", settings.heads, settings.key_size), settings);
        if (block < caching_blocks_) {
            const Value keys = project("attn_k", settings.key_value_heads, settings.key_size);
            const Value values = model_.has_tensor(prefix_ + "attn_v.weight")
                                     ? project("attn_v", settings.key_value_heads, settings.value_size)
                                     : keys;
            kind.latest = cache_heads(model_, prefix_,
                                      {queries, position_heads(model_, prefix_ + "attn_k_norm", keys, settings),
                                       graph_.apply(op::Norm{epsilon_}, {values})},
                                      settings);
        } else {
            for (const char* name : {"attn_k", "attn_v", "attn_k_norm"}) model_.ignore(prefix_ + name + ".weight");
            if (!kind.latest.keys)
                model_.set_error(
                    fail("{} leaves block {} no cache to read", model_.full_key("attention.shared_kv_layers"), block));
            kind.latest = share_heads(model_, kind.latest, queries);
        }
        return project_output(model_, prefix_, attend(model_, prefix_, kind.latest, settings), width_);
    }

    Value feed_forward(int64_t block, const Value& x) {
        Value dense = gated_feed_forward(model_, prefix_, norm("ffn_norm", x),
                                         model_.block_size("feed_forward_length", block), op::Activation::gelu);
        if (!model_.has_tensor(prefix_ + "ffn_gate_inp.weight")) return dense;

        ExpertSettings experts = read_experts(model_);
        experts.activation = {op::Activation::gelu};
        std::vector<float> weight = model_.read_vector(prefix_ + "ffn_gate_inp.scale", width_);
        for (float& value : weight) value /= root(width_);
        const Value routed =
            graph_.apply(op::Norm{epsilon_}, {x, model_.constant(prefix_ + "ffn_gate_inp.scale", {width_}, weight)});
        const Value logits = linear(model_, prefix_ + "ffn_gate_inp", routed, experts.count);
        const Value sparse = routed_experts(model_, prefix_, norm("pre_ffw_norm_2", x), logits, experts);
        const Value normed = norm("post_ffw_norm_1", dense);
        return graph_.add(normed, norm("post_ffw_norm_2", sparse));
    }

    ModelBuilder& model_;
    Graph& graph_ = model_.graph();
    int64_t blocks_ = model_.size("block_count"), width_ = model_.size("embedding_length");
    // Each later block reads the cache of the last of these that is of its kind.
    int64_t caching_blocks_ = blocks_ - model_.count("attention.shared_kv_layers", 0);
    int64_t block_input_width_ = model_.count("embedding_length_per_layer_input", 0);
    float epsilon_ = model_.number("attention.layer_norm_rms_epsilon");
    Kind sliding_, global_;
    std::string prefix_;
};

}  // namespace

void trace_gemma4(ModelBuilder& model) { Gemma4(model).trace(); }

}  // namespace skiff
