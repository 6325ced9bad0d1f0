#include "layers/attention.h"
#include "models/families.h"

namespace skiff {
namespace {

op::Activation::Kind read_activation(ModelBuilder& model) {
    const std::string name = model.word("hidden_activation", "gelu");
    if (name == "gelu_new" || name == "gelu_pytorch_tanh") return op::Activation::gelu;
    if (name == "relu") return op::Activation::relu;
    if (name != "gelu") model.set_error(fail("the activation '{}' is not supported", name));
    return op::Activation::gelu_erf;
}

// The second text of a pair has type 1, where the model has such a type.
Value add_token_types(ModelBuilder& model, const Value& x) {
    const std::string name = "token_types.weight";
    if (!model.has_tensor(name)) return x;
    Graph& graph = model.graph();
    const int64_t width = width_of(x), types = model.elements_of(name) / width;
    if (types <= 1) return graph.add(x, model.vector(name, width));
    return graph.add(x, graph.gather(model.matrix(name, types, width), model.step(StepInput::token_types)));
}

}  // namespace

void trace_bert(ModelBuilder& model) {
    model.set_encoder();
    const int64_t width = model.size("embedding_length");
    const int64_t blocks = model.size("block_count");
    const int64_t hidden_width = model.size("feed_forward_length");
    const float epsilon = model.number("attention.layer_norm_epsilon");
    const op::Activation::Kind activation = read_activation(model);
    const AttentionSettings attention = read_attention_sizes(model, width);
    Graph& graph = model.graph();

    const Embedding embedding = embed_tokens(model, width);
    Value x = add_token_types(model, graph.add(embedding.rows, embed_positions(model, width)));
    x = layer_norm(model, "token_embd_norm", x, epsilon);
    CachedHeads cache;
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        const Heads heads = project_heads(model, prefix, x, attention);
        // No later step reads a block's keys and values, so the next block may write over them.
        cache = block == 0 || model.causal() ? cache_heads(model, prefix, heads, attention)
                                             : overwrite_heads(model, cache, heads);
        x = graph.add(x, project_output(model, prefix, attend(model, prefix, cache, attention), width));
        if (block == blocks - 1) x = output_rows(model, x);
        x = layer_norm(model, prefix + "attn_output_norm", x, epsilon);
        x = graph.add(x, feed_forward(model, prefix, x, hidden_width, activation));
        x = layer_norm(model, prefix + "layer_output_norm", x, epsilon);
    }
    output_features(model, x, embedding);
}

}  // namespace skiff
