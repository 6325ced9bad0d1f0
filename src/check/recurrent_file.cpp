// The cases of op files for CausalConv and StateScan. Their tensors have axes for sequences and tokens first.
#include <algorithm>
#include <cmath>

#include "base/numeric.h"
#include "check/case_file.h"
#include "check/judge.h"
#include "check/recurrent_problem.h"
#include "graph/model_graph.h"

namespace skiff::checks {
namespace {

StateBatch equal_sequences(int64_t sequences, int64_t tokens, int64_t snapshots) {
    StateBatch batch;
    for (int32_t b = 0; b < sequences; b++)
        batch.push_back({static_cast<int32_t>(tokens), b, static_cast<int32_t>(snapshots)});
    return batch;
}

Value fed_input(Problem& problem, FileTensor tensor) {
    Shape shape = {Symbol::tokens};
    shape.insert(shape.end(), tensor.shape.begin() + 2, tensor.shape.end());
    Value input = problem.step_input(Format::f32, shape);
    problem.feed(input, std::move(tensor.values));
    return input;
}

Result<Case> case_with_state(const Entry& entry, Problem problem, std::vector<float> result, std::vector<float> state) {
    SKIFF_TRY(problem.graph.status());
    problem.launches[0].expected = {std::move(result), std::move(state)};
    return device_case(entry.name, std::move(problem), Rows::ignored);
}

Result<Case> read_convolution(const Entry& entry) {
    SKIFF_ASSIGN(FileTensor w, entry.floats("w", {any_size, any_size}));
    const int64_t channels = w.shape[0], history = w.shape[1] - 1;
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", {any_size, any_size, channels}));
    const int64_t sequences = out.shape[0], tokens = out.shape[1];
    SKIFF_ASSIGN(const FileTensor x, entry.floats("x", {sequences, channels, history + tokens}));
    if (history < 1) return fail("w has only one tap");
    // The file has each channel's history and tokens in one row.
    const auto rows = [&](int64_t first, int64_t count) {
        std::vector<float> values;
        for (int64_t b = 0; b < sequences; b++)
            for (int64_t t = first; t < first + count; t++)
                for (int64_t c = 0; c < channels; c++) values.push_back(x.values[(b * channels + c) * x.shape[2] + t]);
        return values;
    };

    Problem problem = {.tolerance = entry.tolerance};
    const StateBatch batch = equal_sequences(sequences, tokens, 1);
    const StateSlots slots(problem, {batch}, {history, channels});
    slots.add_launch(batch, rows(0, history));
    const Value input = fed_input(problem, {Format::f32, out.shape, {}, rows(history, tokens)});
    const Value weight = problem.constant({channels, history + 1}, std::move(w.values));
    slots.add_outputs(problem.graph.apply_all(op::CausalConv{{channels}, false}, slots.inputs(input, {weight})),
                      slots.newest_first(sequences, 1));
    return case_with_state(entry, std::move(problem), std::move(out.values), rows(tokens, history));
}

struct ScanTensors {
    FileTensor values, queries, keys, gates, rates, state;
    std::vector<int32_t> reads;  // if not each sequence's own number
};

Result<Case> scan_case(const Entry& entry, const op::StateScan& scan, ScanTensors file) {
    const int64_t sequences = file.values.shape[0], tokens = file.values.shape[1], heads = file.values.shape[2];
    const std::vector<int64_t> slot(file.state.shape.begin() + 1, file.state.shape.end());
    SKIFF_ASSIGN(const int64_t snapshots, entry.integer("snapshots"));
    if (snapshots < 1 || snapshots > (tokens > max_decode_tokens ? 1 : tokens))
        return fail("{} tokens cannot have {} snapshots", tokens, snapshots);
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", file.values.shape));
    SKIFF_ASSIGN(FileTensor state_out, entry.floats("state_out", {snapshots * sequences, heads, slot[1], slot[2]}));
    StateBatch batch = equal_sequences(sequences, tokens, snapshots);
    for (size_t b = 0; b < file.reads.size(); b++) batch[b].read = file.reads[b];

    Problem problem = {.tolerance = entry.tolerance};
    const StateSlots slots(problem, {batch}, slot);
    slots.add_launch(batch, std::move(file.state.values));
    const Value values = fed_input(problem, std::move(file.values));
    // Mamba's steps have yet to go through softplus.
    const std::vector rest = {fed_input(problem, std::move(file.queries)), fed_input(problem, std::move(file.keys)),
                              fed_input(problem, std::move(file.gates)),
                              problem.constant({heads, file.rates.shape[1]}, std::move(file.rates.values)),
                              scan.delta_rule ? Value{} : problem.constant({heads}, std::vector<float>(heads))};
    slots.add_outputs(problem.graph.apply_all(scan, slots.inputs(values, rest)),
                      slots.newest_first(sequences, snapshots));
    return case_with_state(entry, std::move(problem), std::move(out.values), std::move(state_out.values));
}

Result<Case> read_mamba(const Entry& entry) {
    ScanTensors file;
    SKIFF_ASSIGN(file.values, entry.floats("x", {any_size, any_size, any_size, any_size}));
    const int64_t sequences = file.values.shape[0], tokens = file.values.shape[1], heads = file.values.shape[2];
    SKIFF_ASSIGN(file.keys, entry.floats("B", {sequences, tokens, any_size, any_size}));
    SKIFF_ASSIGN(file.queries, entry.floats("C", file.keys.shape));
    SKIFF_ASSIGN(file.gates, entry.floats("dt", {sequences, tokens, heads}));
    file.gates.shape.push_back(1);
    SKIFF_ASSIGN(file.rates, entry.floats("A", {heads, any_size}));
    SKIFF_ASSIGN(file.state, entry.floats("state", {any_size, heads, file.values.shape[3], file.keys.shape[3]}));
    SKIFF_ASSIGN(const FileTensor ids, read_tensor(entry.file, entry.key("ids"), {sequences}));
    if (ids.format != Format::i32) return fail("ids are {}, not i32", info(ids.format).name);
    for (int64_t b = 0; b < sequences; b++) {
        const auto id = file.reads.emplace_back(load_unaligned<int32_t>(&ids.stored.bytes[4 * b]));
        if (id < 0 || id >= file.state.shape[0]) return fail("there is no slot {}", id);
    }
    return scan_case(entry, {}, std::move(file));
}

Result<Case> read_delta_net(const Entry& entry) {
    ScanTensors file;
    SKIFF_ASSIGN(file.values, entry.floats("v", {any_size, any_size, any_size, any_size}));
    const int64_t sequences = file.values.shape[0], tokens = file.values.shape[1], heads = file.values.shape[2];
    SKIFF_ASSIGN(file.keys, entry.floats("k", {sequences, tokens, any_size, any_size}));
    const int64_t key_size = file.keys.shape[3];
    SKIFF_ASSIGN(file.queries, entry.floats("q", file.keys.shape));
    SKIFF_ASSIGN(file.state, entry.floats("state", {sequences, heads, file.values.shape[3], key_size}));
    SKIFF_ASSIGN(const FileTensor g, entry.floats("g", {sequences, tokens, heads, any_size}));
    SKIFF_ASSIGN(const FileTensor beta, entry.floats("beta", {sequences, tokens, heads, 1}));
    const int64_t steps = g.shape[3];
    file.gates.shape = {sequences, tokens, heads, steps + 1};
    for (int64_t row = 0; row < std::ssize(beta.values); row++) {
        std::copy_n(g.values.begin() + row * steps, steps, std::back_inserter(file.gates.values));
        file.gates.values.push_back(beta.values[row]);
    }
    file.rates = {Format::f32, {heads, 1}, {}, std::vector<float>(heads, 1)};
    const float scale = 1 / std::sqrt(static_cast<float>(key_size));
    return scan_case(entry, {.delta_rule = true, .cycle_groups = true, .scale = scale}, std::move(file));
}

}  // namespace

std::optional<Result<Case>> read_recurrent_case(const Entry& entry, std::string_view kind) {
    if (kind == "ssm_conv") return read_convolution(entry);
    if (kind == "ssm_scan") return read_mamba(entry);
    if (kind == "gated_delta_net") return read_delta_net(entry);
    return std::nullopt;
}

}  // namespace skiff::checks
