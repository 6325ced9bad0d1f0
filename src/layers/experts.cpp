#include "layers/experts.h"

namespace skiff {
namespace {

op::Route::Scoring read_scoring(ModelBuilder& model, op::Route::Scoring fallback) {
    using enum op::Route::Scoring;
    const std::array by_number = {fallback, softmax, sigmoid, late_softmax, sqrt_softplus};
    const int64_t number = model.count("expert_gating_func", 0);
    if (number < std::ssize(by_number)) return by_number[number];
    model.set_error(fail("{} is {}: Skiff knows 1 to 4", model.full_key("expert_gating_func"), number));
    return fallback;
}

// Mixtral and early files do not state it.
int64_t read_hidden_width(ModelBuilder& model) {
    if (model.count("expert_feed_forward_length", 0) > 0) return model.size("expert_feed_forward_length");
    const std::string first = block_prefix(0) + "ffn_up_exps.weight";
    return model.has_tensor(first) ? model.rows_of(first) : model.size("feed_forward_length");
}

Value optional_vector(ModelBuilder& model, const std::string& name, int64_t size) {
    return model.has_tensor(name) ? model.vector(name, size) : Value{};
}

Value token_table(ModelBuilder& model, const std::string& name, int64_t used) {
    const int64_t vocabulary = model.rows_of("token_embd.weight");
    const std::optional<SourceTensor> tensor = model.take(name, {vocabulary, used}, Holds::integers);
    return tensor ? model.input(name, {Format::i32, {vocabulary, used}}, tensor->load) : Value{};
}

std::vector<Value> route(ModelBuilder& model, const std::string& prefix, const Value& logits,
                         const ExpertSettings& settings) {
    // The scale joins the routing weight, which would scale a bias too.
    const std::string scale = prefix + "ffn_down_exps.scale", table = prefix + "ffn_gate_tid2eid.weight";
    if (model.has_tensor(scale) && model.has_tensor(prefix + "ffn_down_exps.bias"))
        model.set_error(fail("tensor {} cannot go with a bias", scale));
    if (model.has_tensor(scale)) model.ignore(prefix + "ffn_down_exps.input_scale");
    std::vector<Value> inputs = {logits, optional_vector(model, prefix + "exp_probs_b.bias", settings.count),
                                 optional_vector(model, scale, settings.count)};
    if (model.has_tensor(table)) {
        inputs.push_back(token_table(model, table, settings.route.used));
        inputs.push_back(model.step(StepInput::tokens));
    }
    std::vector<Value> routing = model.graph().apply_all(settings.route, std::move(inputs));
    routing.resize(2);
    return routing;
}

// The two parts of a tensor in which each expert has its gate's elements and then its up's. `shape` is a part's.
std::array<Value, 2> split_joined(ModelBuilder& model, const std::string& name, const std::vector<int64_t>& shape) {
    std::vector<int64_t> whole = shape;
    whole[1] *= 2;
    const std::optional<SourceTensor> tensor = model.take(name, whole);
    if (!tensor) return {};
    const bool is_bias = shape.size() == 2;
    const TensorType type = {is_bias ? Format::f32 : tensor->format, Shape(shape.begin(), shape.end())};
    const auto part = [&](int index) {
        const WeightLoader load = [stored = *tensor, type, index]() -> Result<SharedBytes> {
            SKIFF_ASSIGN(const SharedBytes all, stored.load());
            const size_t run = all.bytes.size() / type.size(0) / 2;
            std::vector<std::byte> bytes;
            bytes.reserve(all.bytes.size() / 2);
            for (size_t at = index * run; at < all.bytes.size(); at += 2 * run)
                bytes.insert(bytes.end(), all.bytes.begin() + at, all.bytes.begin() + at + run);
            all.release();
            if (type.format == stored.format) return SharedBytes::adopt(std::move(bytes));
            std::vector<float> values(type.elements({}));
            decode(stored.format, bytes.data(), values);
            return SharedBytes::adopt(std::move(values));
        };
        const auto stored_row = [rows = shape[1], index](int64_t row) { return row + (row / rows + index) * rows; };
        const Value value = model.input(fmt::format("{}[{}]", name, index), type, load);
        return is_bias ? value : model.note_rows(value, name, stored_row);
    };
    if (is_bias && is_quantized(tensor->format)) model.set_error(fail("tensor {} is quantized", name));
    return {part(0), part(1)};
}

struct Projection {
    Value weight, bias;
    Value factors;  // [experts, 1, 1]

    Value apply(Graph& graph, const Value& x, const Value& ids) const {
        Value product = graph.apply(op::ExpertMatMul{}, {x, weight, ids, bias});
        if (!factors) return product;
        // The product of 1 with a slot's factor looks it up.
        const Value ones = graph.map(Expression::operand(0) * 0.0f + 1.0f, {graph.slice(x, 1, 0, 1)});
        return graph.map(Expression::operand(0) * Expression::operand(1),
                         {product, graph.apply(op::ExpertMatMul{}, {ones, factors, ids})});
    }
};

// NVFP4 experts each have a factor, and one for activations of four bits, which Skiff never makes.
Value expert_factors(ModelBuilder& model, const std::string& name, int64_t experts) {
    if (!model.has_tensor(name + ".scale") || model.has_tensor(name + ".bias")) return {};
    model.ignore(name + ".input_scale");
    return model.floats(name + ".scale", {experts, 1, 1});
}

Projection projection(ModelBuilder& model, const std::string& name, int64_t experts, int64_t rows, int64_t columns) {
    return {model.weight(name + ".weight", {experts, rows, columns}),
            model.has_tensor(name + ".bias") ? model.floats(name + ".bias", {experts, rows}) : Value{}};
}

std::array<Projection, 2> gate_and_up(ModelBuilder& model, const std::string& prefix, int64_t experts, int64_t rows,
                                      int64_t columns) {
    const std::string joined = prefix + "ffn_gate_up_exps";
    const auto scaled = [&](const std::string& name) {
        Projection result = projection(model, name, experts, rows, columns);
        result.factors = expert_factors(model, name, experts);
        return result;
    };
    if (!model.has_tensor(joined + ".weight"))
        return {scaled(prefix + "ffn_gate_exps"), scaled(prefix + "ffn_up_exps")};
    const std::array<Value, 2> weights = split_joined(model, joined + ".weight", {experts, rows, columns});
    std::array<Value, 2> biases;
    if (model.has_tensor(joined + ".bias")) biases = split_joined(model, joined + ".bias", {experts, rows});
    return {{{weights[0], biases[0]}, {weights[1], biases[1]}}};
}

Value add_to(Graph& graph, const Value& residual, const Value& x) { return residual ? graph.add(residual, x) : x; }

Value add_shared_experts(ModelBuilder& model, const std::string& prefix, const Value& x, const ExpertSettings& settings,
                         const Value& residual) {
    Graph& graph = model.graph();
    const Value gate = linear(model, prefix + "ffn_gate_shexp", x, settings.shared_width);
    const Value up = linear(model, prefix + "ffn_up_shexp", x, settings.shared_width);
    const Value result =
        linear(model, prefix + "ffn_down_shexp", graph.apply(settings.shared_activation, {gate, up}), width_of(x));
    if (!model.has_tensor(prefix + "ffn_gate_inp_shexp.weight")) return add_to(graph, residual, result);

    const Value logit = linear(model, prefix + "ffn_gate_inp_shexp", x, 1);
    const Expression gated = Expression::operand(0) / (1 + exp(0 - Expression::operand(1)));
    return residual ? graph.map(gated + Expression::operand(2), {result, logit, residual})
                    : graph.map(gated, {result, logit});
}

}  // namespace

ExpertSettings read_experts(ModelBuilder& model, RoutingDefaults defaults) {
    ExpertSettings settings;
    settings.count = size_up_to(model, "expert_count", max_experts);
    settings.hidden_width = read_hidden_width(model);
    settings.shared_width = model.count("expert_shared_feed_forward_length", 0);
    if (settings.shared_width == 0)
        settings.shared_width = model.count("expert_shared_count", 0) * settings.hidden_width;

    op::Route& route = settings.route;
    route.used = model.size("expert_used_count");
    if (route.used > settings.count)
        model.set_error(fail("{} is {}, more than the {} experts", model.full_key("expert_used_count"), route.used,
                             settings.count));
    route.scoring = read_scoring(model, defaults.scoring);
    route.normalize = model.flag("expert_weights_norm", defaults.normalize);
    // For the scale and the groups, 0 means none.
    if (const float scale = model.number("expert_weights_scale", 0); scale != 0) route.scale = scale;
    if (const int64_t groups = model.count("expert_group_count", 0); groups > 1) {
        route.groups = groups;
        route.groups_used = model.size("expert_group_used_count");
    }
    return settings;
}

Value routed_experts(ModelBuilder& model, const std::string& prefix, const Value& x, const Value& logits,
                     const ExpertSettings& settings) {
    const std::vector<Value> routing = route(model, prefix, logits, settings);
    const Value& ids = routing[op::Route::ids];
    const auto [gate, up] = gate_and_up(model, prefix, settings.count, settings.hidden_width, width_of(x));
    const Projection down =
        projection(model, prefix + "ffn_down_exps", settings.count, width_of(x), settings.hidden_width);
    Graph& graph = model.graph();
    const Value hidden = graph.apply(settings.activation, {gate.apply(graph, x, ids), up.apply(graph, x, ids)});
    return graph.apply(op::WeightedSum{}, {down.apply(graph, hidden, ids), routing[op::Route::weights]});
}

Value mixture_of_experts(ModelBuilder& model, const std::string& prefix, const Value& x, const ExpertSettings& settings,
                         const Value& residual) {
    const Value base = settings.shared_width > 0 ? add_shared_experts(model, prefix, x, settings, residual) : residual;
    const Value logits = linear(model, prefix + "ffn_gate_inp", x, settings.count);
    return add_to(model.graph(), base, routed_experts(model, prefix, x, logits, settings));
}

}  // namespace skiff
