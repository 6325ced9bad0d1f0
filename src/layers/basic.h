// The layers that nearly every family has. A `name` is a tensor's, less ".weight" or ".bias".
#pragma once

#include <string>
#include <vector>

#include "layers/model_builder.h"

namespace skiff {

enum class Bias { if_present, required };

// "blk.3."
std::string block_prefix(int64_t block);

// A size that kernels bound.
int64_t size_up_to(ModelBuilder& model, std::string_view key, int64_t most);

// The blocks that give the logits. Any after them predict further tokens: see prediction_head.h.
int64_t read_main_blocks(ModelBuilder& model);

Value linear(ModelBuilder& model, const std::string& name, const Value& x, int64_t width, Bias bias = Bias::if_present);
// Several projections of x, which the file keeps as the rows of one tensor.
std::vector<Value> joined_linear(ModelBuilder& model, const std::string& name, const Value& x,
                                 const std::vector<int64_t>& widths, Bias bias = Bias::if_present);

Value rms_norm(ModelBuilder& model, const std::string& name, const Value& x, float epsilon);
Value layer_norm(ModelBuilder& model, const std::string& name, const Value& x, float epsilon);

// x * sigmoid(gate)
Value sigmoid_gate(Graph& graph, const Value& x, const Value& gate);

// down(f(up(x)))
Value feed_forward(ModelBuilder& model, const std::string& prefix, const Value& x, int64_t hidden_width,
                   op::Activation::Kind activation, Bias bias = Bias::if_present);
// down(f(gate(x)) * up(x)). The gate is a tensor of its own, or the first half of up's rows.
Value gated_feed_forward(ModelBuilder& model, const std::string& prefix, const Value& x, int64_t hidden_width,
                         op::Activation::Kind activation);

struct Embedding {
    Value table;
    Value rows;  // of this step's tokens
};

Embedding embed_tokens(ModelBuilder& model, int64_t width);
// From a learned table, which bounds the context.
Value embed_positions(ModelBuilder& model, int64_t width);

// Drops the tokens whose logits nobody wants. It may come as soon as the last attention is done.
Value output_rows(ModelBuilder& model, const Value& x);
// Ends the model with x itself, or with its classification head's scores, as the task says.
void output_features(ModelBuilder& model, const Value& x, const Embedding& embedding);
// By the output matrix, or without one by the embedding's.
Value project_logits(ModelBuilder& model, const Value& x, const Embedding& embedding);
// Ends a decoder, for any task.
void output_logits(ModelBuilder& model, const Value& x, const Embedding& embedding, float soft_cap = 0);

}  // namespace skiff
