#include "layers/recurrent.h"

#include <algorithm>
#include <cmath>

namespace skiff {
namespace {

using op::StateScan;

// Gives the op's results, or absent values after an error.
std::vector<Value> apply_with_state(ModelBuilder& model, const Op& op, const Value& x, const Value& state,
                                    const std::vector<Value>& rest, size_t results) {
    std::vector inputs = {x, state, model.step(StepInput::sequences), model.step(StepInput::state_reads),
                          model.step(StepInput::state_writes)};
    inputs.insert(inputs.end(), rest.begin(), rest.end());
    std::vector<Value> outputs = model.graph().apply_all(op, inputs);
    outputs.resize(1 + results);
    return {outputs.begin() + 1, outputs.end()};
}

std::vector<Value> convolve(ModelBuilder& model, const std::string& prefix, const Value& x, int64_t taps,
                            const std::vector<int64_t>& parts) {
    const std::string name = prefix + "ssm_conv1d";
    const int64_t channels = width_of(x);
    const Value weight = model.floats(name + ".weight", {channels, taps});
    const Value bias = model.has_tensor(name + ".bias") ? model.vector(name + ".bias", channels) : Value{};
    const Value history = model.state(prefix + "history", {taps - 1, channels});
    return apply_with_state(model, op::CausalConv{parts}, x, history, {weight, bias}, parts.size());
}

// Each is in rows, with its heads or groups side by side.
struct ScanRows {
    Value queries, keys, values, gates;
};

// -> [tokens, heads, value size]
Value scan(ModelBuilder& model, const std::string& prefix, const StateScan& op, const ScanRows& rows, int64_t heads,
           int64_t groups, int64_t rate_count) {
    const auto split = [&](const Value& x, int64_t parts) {
        return model.graph().view(x, {Symbol::tokens, parts, width_of(x) / parts});
    };
    const Value values = split(rows.values, heads), keys = split(rows.keys, groups);
    const std::vector rest = {split(rows.queries, groups),
                              keys,
                              split(rows.gates, heads),
                              model.floats(prefix + "ssm_a", {heads, rate_count}),
                              model.vector(prefix + "ssm_dt.bias", heads),
                              op.delta_rule ? Value{} : model.vector(prefix + "ssm_d", heads)};
    const Value state = model.state(prefix + "state", {heads, width_of(values), width_of(keys)});
    return apply_with_state(model, op, values, state, rest, 1)[0];
}

void check_heads(ModelBuilder& model, const RecurrentSettings& settings) {
    if (settings.inner_width % settings.heads != 0)
        model.set_error(fail("{} is {}, which does not divide the inner size of {}",
                             model.full_key("ssm.time_step_rank"), settings.heads, settings.inner_width));
    if (settings.heads % settings.groups != 0)
        model.set_error(fail("{} is {}, which does not divide the {} heads", model.full_key("ssm.group_count"),
                             settings.groups, settings.heads));
}

// Some rows of a stored matrix: `count` from `first`, and again every `period` rows.
struct RowRuns {
    int64_t first, count, period;
};

// Gives the matrix of those rows, one set of runs after another. With `turns`, the sets instead take turns row by row.
// The sets come from one tensor of `shape`, or each from its own.
Value pick_rows(ModelBuilder& model, const std::string& name, const std::vector<std::string>& tensor_names,
                const std::vector<int64_t>& shape, const std::vector<RowRuns>& sets, int64_t repeats, bool turns) {
    std::vector<SourceTensor> tensors;
    for (const std::string& tensor_name : tensor_names)
        if (std::optional<SourceTensor> tensor = model.take(tensor_name, shape)) tensors.push_back(*std::move(tensor));
    if (!model.ok()) return {};
    const bool same_format =
        std::ranges::count(tensors, tensors[0].format, &SourceTensor::format) == std::ssize(tensors);
    const Format format = same_format ? tensors[0].format : Format::f32;
    const int64_t columns = shape[1];
    int64_t rows = 0;
    for (const RowRuns& runs : sets) rows += runs.count * repeats;

    // By tensor, the stored row for each row, or -1.
    std::vector stored_rows(tensors.size(), std::vector<int64_t>(rows, -1));
    for (int64_t set = 0, done = 0; set < std::ssize(sets); set++) {
        const auto [first, count, period] = sets[set];
        for (int64_t i = 0; i < count * repeats; i++, done++)
            stored_rows[set % tensors.size()][turns ? i * std::ssize(sets) + set : done] =
                first + i / count * period + i % count;
    }
    const WeightLoader load = [=]() -> Result<SharedBytes> {
        const int64_t row_bytes = stored_bytes(format, columns);
        std::vector<std::byte> bytes(rows * row_bytes);
        std::vector<float> values(columns);
        for (size_t i = 0; i < tensors.size(); i++) {
            SKIFF_ASSIGN(const SharedBytes stored, tensors[i].load());
            for (int64_t row = 0; row < rows; row++) {
                if (stored_rows[i][row] < 0) continue;
                const std::byte* source = &stored.bytes[stored_bytes(tensors[i].format, stored_rows[i][row] * columns)];
                if (!same_format) decode(tensors[i].format, source, values);
                std::copy_n(same_format ? source : std::as_bytes(std::span(values)).data(), row_bytes,
                            bytes.begin() + row * row_bytes);
            }
            stored.release();
        }
        return SharedBytes::adopt(std::move(bytes));
    };
    Value weight = model.input(name, {format, {rows, columns}}, load);
    for (size_t i = 0; i < tensors.size(); i++)
        model.note_rows(weight, tensor_names[i], [of = stored_rows[i]](int64_t row) { return of[row]; });
    return weight;
}

// One matrix for each head's step and strength, so that the layer's projections are few enough to run as one.
Value gate_matrix(ModelBuilder& model, const std::string& prefix, const RecurrentSettings& settings, int64_t width) {
    const std::string joined = prefix + "ssm_ba.weight", steps = prefix + "ssm_alpha.weight";
    if (!model.has_tensor(joined)) {
        const RowRuns all = {0, settings.heads, 0};
        return pick_rows(model, steps, {steps, prefix + "ssm_beta.weight"}, {settings.heads, width}, {all, all}, 1,
                         true);
    }
    // Each group has its strengths and then its steps.
    const int64_t count = settings.heads / settings.groups;
    return pick_rows(model, joined, {joined}, {2 * settings.heads, width},
                     {{count, count, 2 * count}, {0, count, 2 * count}}, settings.groups, true);
}

// The matrices for q, k and v together, and for the output gate. Early Qwen3-Next files have all four group by group.
std::pair<Value, Value> input_matrices(ModelBuilder& model, const std::string& prefix,
                                       const RecurrentSettings& settings, int64_t width) {
    const std::string joined = prefix + "ssm_in.weight";
    const int64_t key = settings.key_size, value = settings.inner_width / settings.groups, period = 2 * (key + value);
    if (!model.has_tensor(joined))
        return {model.matrix(prefix + "attn_qkv.weight", (2 * key + value) * settings.groups, width),
                model.matrix(prefix + "attn_gate.weight", settings.inner_width, width)};
    const auto pick = [&](const char* part, const std::vector<RowRuns>& sets) {
        return pick_rows(model, joined + part, {joined}, {period * settings.groups, width}, sets, settings.groups,
                         false);
    };
    return {pick("[0]", {{0, key, period}, {key, key, period}, {2 * key, value, period}}),
            pick("[1]", {{2 * key + value, value, period}})};
}

}  // namespace

RecurrentSettings read_recurrent(ModelBuilder& model) {
    const RecurrentSettings settings = {.taps = model.size("ssm.conv_kernel"),
                                        .inner_width = model.size("ssm.inner_size"),
                                        .key_size = model.size("ssm.state_size"),
                                        .heads = model.size("ssm.time_step_rank"),
                                        .groups = model.count("ssm.group_count", 0) ? model.size("ssm.group_count") : 1,
                                        .epsilon = model.number("attention.layer_norm_rms_epsilon")};
    if (const Status taps = check_range(model.full_key("ssm.conv_kernel"), settings.taps, 2, op::CausalConv::max_taps);
        !taps)
        model.set_error(taps.error());
    return settings;
}

Value mamba(ModelBuilder& model, const std::string& prefix, const Value& x, const RecurrentSettings& settings) {
    Graph& graph = model.graph();
    const int64_t inner = settings.inner_width, rank = settings.heads;
    const std::vector<Value> projected = joined_linear(model, prefix + "ssm_in", x, {inner, inner});
    const Value values = convolve(model, prefix, projected[0], settings.taps, {inner})[0];
    std::vector<Value> parts =
        joined_linear(model, prefix + "ssm_x", values, {rank, settings.key_size, settings.key_size});
    if (model.flag("ssm.dt_b_c_rms", false)) {
        const op::Norm norm = {model.number("ssm.dt_b_c_rms_epsilon", settings.epsilon)};
        for (Value& part : parts) part = graph.apply(norm, {part});
    }
    const Value steps = graph.matmul(parts[0], model.matrix(prefix + "ssm_dt.weight", inner, rank));
    const Value mixed = scan(model, prefix, {}, {parts[2], parts[1], values, steps}, inner, 1, settings.key_size);
    const Value gated =
        graph.apply(op::Activation{op::Activation::silu}, {projected[1], graph.view(mixed, {Symbol::tokens, inner})});
    return linear(model, prefix + "ssm_out", gated, width_of(x));
}

Value mamba2(ModelBuilder& model, const std::string& prefix, const Value& x, const RecurrentSettings& settings) {
    Graph& graph = model.graph();
    check_heads(model, settings);
    const int64_t inner = settings.inner_width, groups = settings.groups, keys = groups * settings.key_size;
    const std::vector<Value> projected =
        joined_linear(model, prefix + "ssm_in", x, {inner, inner + 2 * keys, settings.heads});
    const std::vector<Value> parts = convolve(model, prefix, projected[1], settings.taps, {inner, keys, keys});
    const Value mixed =
        scan(model, prefix, {}, {parts[2], parts[1], parts[0], projected[2]}, settings.heads, groups, 1);

    const Shape rows = {Symbol::tokens, inner};
    Value y = graph.apply(op::Activation{op::Activation::silu}, {projected[0], graph.view(mixed, rows)});
    if (groups == 1) {
        y = rms_norm(model, prefix + "ssm_norm", y, settings.epsilon);
    } else {
        y = graph.apply(op::Norm{settings.epsilon}, {graph.view(y, {Symbol::tokens, groups, inner / groups})});
        const Value weight = model.floats(prefix + "ssm_norm.weight", {groups, inner / groups});
        y = graph.view(graph.map(Expression::operand(0) * Expression::operand(1), {y, weight}), rows);
    }
    return linear(model, prefix + "ssm_out", y, width_of(x));
}

Value gated_delta_net(ModelBuilder& model, const std::string& prefix, const Value& x, const RecurrentSettings& settings,
                      const DeltaNetOptions& options) {
    Graph& graph = model.graph();
    check_heads(model, settings);
    const int64_t inner = settings.inner_width, keys = settings.groups * settings.key_size;
    const auto [qkv_matrix, output_gate_matrix] = input_matrices(model, prefix, settings, width_of(x));
    const Value qkv = graph.matmul(x, qkv_matrix), output_gate = graph.matmul(x, output_gate_matrix);
    const Value gates = graph.matmul(x, gate_matrix(model, prefix, settings, width_of(x)));
    const std::vector<Value> parts = convolve(model, prefix, qkv, settings.taps, {keys, keys, inner});
    const StateScan rule = {.delta_rule = true,
                            .cycle_groups = options.cycle_groups,
                            .norm_epsilon = settings.epsilon,
                            .scale = 1 / std::sqrt(static_cast<float>(settings.key_size))};
    const Value mixed =
        scan(model, prefix, rule, {parts[0], parts[1], parts[2], gates}, settings.heads, settings.groups, 1);

    const Value normed =
        graph.view(rms_norm(model, prefix + "ssm_norm", mixed, settings.epsilon), {Symbol::tokens, inner});
    const Value gated = options.output_gate == DeltaNetOptions::silu
                            ? graph.apply(op::Activation{op::Activation::silu}, {output_gate, normed})
                            : sigmoid_gate(graph, normed, output_gate);
    return linear(model, prefix + "ssm_out", gated, width_of(x));
}

bool is_recurrent_block(ModelBuilder& model, int64_t block) {
    if (model.has("attention.recurrent_layers")) return model.block_count("attention.recurrent_layers", block) != 0;
    return (block + 1) % model.size("full_attention_interval", 4) != 0;
}

}  // namespace skiff
