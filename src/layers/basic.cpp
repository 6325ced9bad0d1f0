#include "layers/basic.h"

namespace skiff {

std::string block_prefix(int64_t block) { return fmt::format("blk.{}.", block); }

int64_t size_up_to(ModelBuilder& model, std::string_view key, int64_t most) {
    const int64_t size = model.size(key);
    if (size > most) model.set_error(fail("{} is {}, above the limit of {}", model.full_key(key), size, most));
    return model.ok() ? size : 1;
}

int64_t read_main_blocks(ModelBuilder& model) {
    constexpr int64_t max_extra = 64;
    const int64_t all = model.size("block_count"), extra = model.count("nextn_predict_layers", 0);
    if (extra >= all || extra > max_extra)
        model.set_error(fail("{} is {}, too many for {} blocks", model.full_key("nextn_predict_layers"), extra, all));
    for (int64_t block = all - extra; block < all && model.ok(); block++) model.ignore_all(block_prefix(block));
    return model.ok() ? all - extra : 1;
}

std::vector<Value> joined_linear(ModelBuilder& model, const std::string& name, const Value& x,
                                 const std::vector<int64_t>& widths, Bias bias) {
    std::vector<Value> products = model.matrices(name + ".weight", widths, width_of(x));
    for (Value& product : products) product = model.graph().matmul(x, product);
    // NVFP4 matrices come with a factor of their own, and one for activations of four bits, which Skiff never makes.
    if (model.elements_of(name + ".scale") == 1) {
        const Value scale = model.vector(name + ".scale", 1);
        for (Value& product : products)
            product = model.graph().map(Expression::operand(0) * Expression::operand(1), {product, scale});
        model.ignore(name + ".input_scale");
    }
    if (bias == Bias::if_present && !model.has_tensor(name + ".bias")) return products;
    const std::vector<Value> biases = model.vectors(name + ".bias", widths);
    for (size_t i = 0; i < products.size(); i++) products[i] = model.graph().add(products[i], biases[i]);
    return products;
}

Value linear(ModelBuilder& model, const std::string& name, const Value& x, int64_t width, Bias bias) {
    return joined_linear(model, name, x, {width}, bias)[0];
}

Value rms_norm(ModelBuilder& model, const std::string& name, const Value& x, float epsilon) {
    return model.graph().apply(op::Norm{epsilon}, {x, model.vector(name + ".weight", width_of(x))});
}

Value layer_norm(ModelBuilder& model, const std::string& name, const Value& x, float epsilon) {
    return model.graph().apply(
        op::Norm{.epsilon = epsilon, .centered = true},
        {x, model.vector(name + ".weight", width_of(x)), model.vector(name + ".bias", width_of(x))});
}

Value sigmoid_gate(Graph& graph, const Value& x, const Value& gate) {
    return graph.map(Expression::operand(0) * sigmoid(Expression::operand(1)), {x, gate});
}

Value feed_forward(ModelBuilder& model, const std::string& prefix, const Value& x, int64_t hidden_width,
                   op::Activation::Kind activation, Bias bias) {
    const Value up = linear(model, prefix + "ffn_up", x, hidden_width, bias);
    return linear(model, prefix + "ffn_down", model.graph().apply(op::Activation{activation}, {up}), width_of(x), bias);
}

Value gated_feed_forward(ModelBuilder& model, const std::string& prefix, const Value& x, int64_t hidden_width,
                         op::Activation::Kind activation) {
    const bool joined = !model.has_tensor(prefix + "ffn_gate.weight") && model.has_tensor(prefix + "ffn_up.weight") &&
                        model.rows_of(prefix + "ffn_up.weight") != hidden_width;
    const std::vector<Value> halves = joined ? joined_linear(model, prefix + "ffn_up", x, {hidden_width, hidden_width})
                                             : std::vector{linear(model, prefix + "ffn_gate", x, hidden_width),
                                                           linear(model, prefix + "ffn_up", x, hidden_width)};
    return linear(model, prefix + "ffn_down", model.graph().apply(op::Activation{activation}, halves), width_of(x));
}

Embedding embed_tokens(ModelBuilder& model, int64_t width) {
    const std::string name = "token_embd.weight";
    const Value table = model.matrix(name, model.size("vocab_size", model.rows_of(name)), width);
    return {table, model.graph().gather(table, model.step(StepInput::tokens))};
}

Value embed_positions(ModelBuilder& model, int64_t width) {
    model.set_learned_positions();
    const Value table = model.matrix("position_embd.weight", model.trained_context(), width);
    return model.graph().gather(table, model.step(StepInput::positions));
}

Value output_rows(ModelBuilder& model, const Value& x) {
    // The head reads every token's result, and drops the rows itself.
    if (model.task().prediction_head) return x;
    return model.graph().gather(x, model.step(StepInput::output_rows));
}

void output_features(ModelBuilder& model, const Value& x, const Embedding& embedding) {
    if (!model.ok()) return;
    Graph& graph = model.graph();
    model.set_vocabulary_size(embedding.table.type.size(0));
    for (const std::string head : {"output", "cls", "cls.output"})
        for (const char* part : {".weight", ".bias"}) model.ignore(head + part);
    if (model.task().output == Task::Output::embeddings) return graph.add_output(x);

    const int64_t width = width_of(x), labels = model.elements_of("cls.output.weight") / width;
    if (labels == 0) return model.set_error(fail("the model has no classification head, so it cannot rank or score"));
    const bool has_pooler = model.has_tensor("cls.weight");
    const Value pooled = has_pooler ? graph.map(tanh(Expression::operand(0)), {linear(model, "cls", x, width)}) : x;
    graph.add_output(linear(model, "cls.output", pooled, labels));
}

Value project_logits(ModelBuilder& model, const Value& x, const Embedding& embedding) {
    if (!model.ok()) return {};
    return model.has_tensor("output.weight") ? linear(model, "output", x, embedding.table.type.size(0))
                                             : model.graph().matmul(x, embedding.table);
}

void output_logits(ModelBuilder& model, const Value& x, const Embedding& embedding, float soft_cap) {
    if (model.task().output != Task::Output::logits) return output_features(model, x, embedding);
    if (!model.flag("has_output", true))
        model.set_error(fail("the model has no output matrix, so it cannot generate text: try 'skiff embed'"));
    if (!model.ok()) return;
    Graph& graph = model.graph();
    const Value logits = project_logits(model, x, embedding);
    graph.add_output(soft_cap == 0 ? logits : graph.map(tanh(Expression::operand(0) / soft_cap) * soft_cap, {logits}));
}

}  // namespace skiff
