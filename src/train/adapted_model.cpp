#include "train/adapted_model.h"

#include <fmt/ranges.h>

#include <bit>
#include <map>

#include "base/numeric.h"
#include "base/strings.h"
#include "engine/trace.h"
#include "graph/arrays/softmax.h"
#include "graph/replay.h"

namespace skiff::train {
namespace {

using arrays::Array;
using arrays::in0;
using arrays::in1;

// "attn_q" of "blk.3.attn_q.weight", or nothing outside the blocks.
std::string_view kind_of(std::string_view tensor) {
    const std::vector<std::string_view> parts = split(tensor, '.');
    return parts.size() == 4 && parts[0] == "blk" && parts[3] == "weight" ? parts[2] : "";
}

// Each length is a plan, so there are only four for each doubling.
int64_t padded_length(int64_t tokens) {
    return round_up(tokens, std::max<int64_t>(16, std::bit_floor(static_cast<uint64_t>(tokens)) / 4));
}

// A cache plane stands for the heads that were written to it.
Value attend_densely(Graph& graph, const op::Attention& attention, const std::vector<Value>& inputs) {
    const auto batched = [&](int slot) {
        const Array heads(graph, inputs[slot]);
        return heads.reshape({1, heads.size(0), heads.size(1), heads.size(2)});
    };
    const Array queries = batched(op::Attention::queries), keys = batched(op::Attention::keys);
    const Array values =
        attention.latent_size ? keys.slice(3, 0, attention.latent_size) : batched(op::Attention::values);
    const op::DenseAttention dense = {attention.scale, attention.causal, attention.window, attention.soft_cap};
    return arrays::apply(graph, dense, {queries, keys, values, {}, {graph, inputs[op::Attention::sinks]}},
                         {queries.size(1), queries.size(2), values.size(3)})
        .value();
}

}  // namespace

struct AdaptedModel::Recipe {
    // An input may be only some rows of its stored matrix.
    struct Change {
        size_t first_factor;
        int64_t first_row;
    };
    ModelGraph model;
    std::map<int, Change> changes;  // by the weight's value id
    float scale;

    Result<Array> logits(Graph& graph, std::span<const Array> weights, std::span<const Array> factors,
                         const Array& tokens) const {
        std::vector<Value> values(model.graph.value_count());
        const Array places = to_integers(arrays::iota(graph, tokens.size(0)));
        for (size_t i = 0; i < weights.size(); i++) {
            Value& value = values[model.graph.inputs()[i].value.id] = weights[i].value();
            const auto* step = std::get_if<StepSource>(&model.sources[i]);
            if (step && step->input == StepInput::tokens) value = tokens.value();
            if (step && (step->input == StepInput::positions || step->input == StepInput::output_rows))
                value = places.value();
        }
        for (Node node : model.graph.nodes()) {
            if (auto* view = std::get_if<op::View>(&node.op); view && view->shape[0].is_symbol())
                view->shape[0] = tokens.size(0);
            SKIFF_TRY(add_node(graph, node, values));
            if (node.as<op::MatMul>()) add_change(graph, node, factors, values);
            SKIFF_TRY(graph.status());
        }
        return Array(graph, values[model.graph.outputs()[0].id]);
    }

private:
    static Status add_node(Graph& graph, const Node& node, std::vector<Value>& values) {
        std::vector<Value> inputs = node.inputs;
        bool needs_cache = false;
        for (Value& input : inputs)
            if (input) needs_cache |= !(input = values[input.id]);
        Value& output = values[node.outputs[0].id];
        if (node.as<op::CacheWrite>())
            output = inputs[op::CacheWrite::x];
        else if (node.as<op::Attention>() && !inputs[op::Attention::slopes] && !inputs[op::Attention::bias])
            output = attend_densely(graph, *node.as<op::Attention>(), inputs);
        else if (needs_cache)
            return fail("this model cannot be trained, since {} has no gradient", op_name(node.op));
        else
            replay(node, graph, values);
        return {};
    }

    void add_change(Graph& graph, const Node& product, std::span<const Array> factors,
                    std::vector<Value>& values) const {
        const auto found = changes.find(product.inputs[op::MatMul::weight].id);
        if (found == changes.end() || !graph.status()) return;
        const auto [first_factor, first_row] = found->second;
        const Array x(graph, values[product.inputs[op::MatMul::x].id]), base(graph, values[product.outputs[0].id]);
        const Array thin = linear(x, factors[first_factor]).map(in0 * scale);
        const Array change = linear(thin, factors[first_factor + 1].slice(0, first_row, base.size(1)));
        values[product.outputs[0].id] = arrays::map(in0 + in1, {base, change}).value();
    }
};

Result<AdaptedModel> AdaptedModel::create(const ModelFile& file, const AdapterShape& shape, int64_t context_tokens) {
    SKIFF_ASSIGN(TracedModel traced, trace_file(file, {}));
    if (!traced.causal) return fail("this model does not predict the next token, so it cannot be trained on text");
    if (traced.learned_positions && context_tokens > traced.trained_context)
        return fail("a context of {} tokens is longer than the {} positions that this model has learned",
                    context_tokens, traced.trained_context);
    traced.fit_to_context(context_tokens);

    AdaptedModel adapted;
    adapted.context_tokens_ = context_tokens;
    const auto recipe = std::make_shared<Recipe>();
    const std::vector<Graph::Input>& inputs = traced.model.graph.inputs();
    std::map<std::string, size_t> first_factors;
    std::set<std::string_view> kinds;
    for (const RowOrigin& origin : traced.origins) {
        const Value& weight = inputs[origin.input].value;
        const std::string_view kind = kind_of(origin.tensor);
        const int64_t first = origin.stored_row(0), rows = weight.type.size(0);
        if (kind.empty() || weight.type.rank() != 2 || origin.shape.size() != 2 || origin.transposed ||
            !file.find(origin.tensor) || first < 0 || origin.stored_row(rows - 1) != first + rows - 1)
            continue;
        kinds.insert(kind);
        if (shape.targets.empty() ? kind.starts_with("ffn_gate_inp") : std::ranges::count(shape.targets, kind) == 0)
            continue;
        if (weight.type.format == Format::nvfp4) return fail("{} is NVFP4, which cannot be trained on", origin.tensor);
        const auto [place, is_new] = first_factors.emplace(origin.tensor, adapted.factors_.size());
        if (is_new)
            adapted.factors_.insert(adapted.factors_.end(),
                                    {{origin.tensor + ".lora_a", {shape.rank, origin.shape[1]}},
                                     {origin.tensor + ".lora_b", {origin.shape[0], shape.rank}}});
        recipe->changes[weight.id] = {place->second, first};
    }
    for (const std::string& target : shape.targets)
        if (!kinds.contains(target))
            return fail("the model has no matrix '{}' to adapt: choose from {}", printable(target),
                        fmt::join(kinds, ", "));
    if (adapted.factors_.empty()) return fail("the model has no matrix to adapt");

    for (size_t i = 0; i < inputs.size(); i++) {
        Tensor& weight = adapted.weights_.emplace_back();
        if (const auto* load = std::get_if<WeightLoader>(&traced.model.sources[i]))
            weight = Tensor::holding({inputs[i].value.type.format, Array(traced.model.graph, inputs[i].value).sizes()},
                                     *load);
    }
    recipe->model = std::move(traced.model);
    recipe->scale = shape.alpha / static_cast<float>(shape.rank);
    adapted.recipe_ = recipe;
    return adapted;
}

// Padding comes last, where no real token sees it.
Result<Tensor> AdaptedModel::loss(std::span<const Tensor> factors, const Example& example, float weight) const {
    const int64_t count = std::ssize(example.tokens) - 1, length = std::min(padded_length(count), context_tokens_);
    const int64_t vocabulary = recipe_->model.graph.outputs()[0].type.width();
    if (const Token highest = std::ranges::max(example.tokens); highest >= vocabulary)
        return fail("token id {} is outside the model's vocabulary of {}", highest, vocabulary);
    std::vector<int32_t> tokens(length), targets(length);
    std::vector<float> weights(length);
    for (int64_t i = 0; i < count; i++) {
        tokens[i] = example.tokens[i];
        targets[i] = example.tokens[i + 1];
        weights[i] = example.is_learned[i + 1] ? weight : 0;
    }
    std::vector<Tensor> inputs = {Tensor::of({length}, std::move(tokens)), Tensor::of({length}, std::move(targets)),
                                  Tensor::of({length}, std::move(weights))};
    inputs.insert(inputs.end(), weights_.begin(), weights_.end());
    inputs.insert(inputs.end(), factors.begin(), factors.end());

    const auto trace = [recipe = recipe_](tensor::Tracer& tracer,
                                          std::span<const Array> in) -> Result<std::vector<Array>> {
        const size_t weight_count = recipe->model.sources.size();
        SKIFF_ASSIGN(const Array logits,
                     recipe->logits(tracer.graph, in.subspan(3, weight_count), in.subspan(3 + weight_count), in[0]));
        return std::vector{arrays::map(in0 * in1, {cross_entropy_of_classes(logits, in[1].floats()), in[2]}).sum({0})};
    };
    SKIFF_ASSIGN(const auto results,
                 Tensor::computed(fmt::format("loss of {}", fmt::ptr(recipe_.get())), std::move(inputs), trace));
    return results[0];
}

}  // namespace skiff::train
