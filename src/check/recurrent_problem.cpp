#include "check/recurrent_problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "check/judge.h"
#include "graph/model_graph.h"

namespace skiff::checks {

StateSlots::StateSlots(Problem& problem, const std::vector<StateBatch>& batches, const std::vector<int64_t>& shape)
    : problem_(problem) {
    Bounds& bounds = problem.bounds;
    int64_t most_written = 1;
    for (const StateBatch& batch : batches) {
        int64_t tokens = 0, written = 0;
        for (const StatePart& part : batch) {
            tokens += part.tokens;
            written += part.snapshots;
            readable_ = std::max(readable_, part.read + 1);
            bounds.sequence_tokens = std::max<int64_t>(bounds.sequence_tokens, part.tokens);
        }
        bounds.tokens = std::max(bounds.tokens, tokens);
        bounds.sequences = std::max(bounds.sequences, std::ssize(batch));
        most_written = std::max(most_written, written);
    }
    Shape with_slots = {Dim(readable_ + most_written)};
    with_slots.insert(with_slots.end(), shape.begin(), shape.end());
    state_ = problem.step_input(Format::f32, with_slots);
    sequences_ = problem.step_input(Format::i32, {Symbol::sequences, 4});
    reads_ = problem.step_input(Format::i32, {Symbol::sequences});
    writes_ = problem.step_input(Format::i32, {Symbol::tokens});
}

std::vector<Value> StateSlots::inputs(const Value& x, const std::vector<Value>& rest) const {
    std::vector all = {x, state_, sequences_, reads_, writes_};
    all.insert(all.end(), rest.begin(), rest.end());
    return all;
}

void StateSlots::add_outputs(const std::vector<Value>& outputs, std::vector<int32_t> chosen) const {
    Graph& graph = problem_.graph;
    if (!graph.status()) return;
    for (size_t i = 1; i < outputs.size(); i++) graph.add_output(outputs[i]);
    if (chosen.empty()) {
        chosen.resize(state_.type.size(0));
        std::iota(chosen.begin(), chosen.end(), 0);
    }
    const Shape count = {Dim(std::ssize(chosen))};
    graph.add_output(graph.gather(graph.view(outputs[0], {state_.type.size(0), state_.type.inner_elements()}),
                                  problem_.constant(Format::i32, count, SharedBytes::adopt(std::move(chosen)))));
}

int32_t StateSlots::add_launch(const StateBatch& batch, std::vector<float> readable) const {
    std::vector<op::SequenceSpan> spans;
    std::vector<int32_t> reads, writes;
    int32_t next_slot = readable_;
    for (const StatePart& part : batch) {
        spans.push_back({static_cast<int32_t>(writes.size()), part.tokens, part.tokens, 0});
        reads.push_back(part.read);
        writes.resize(writes.size() + part.tokens - part.snapshots, -1);
        for (int32_t i = 0; i < part.snapshots; i++) writes.push_back(next_slot++);
    }
    // A slot holds anything until it is written, and one that nobody names must stay as it is.
    readable.resize(next_slot * state_.type.inner_elements(), NAN);
    readable.resize(state_.type.elements({}), 1);

    const auto tokens = static_cast<int32_t>(writes.size());
    problem_.add_launch({tokens, static_cast<int32_t>(batch.size())});
    problem_.feed(state_, std::move(readable));
    problem_.feed(sequences_, std::move(spans));
    problem_.feed(reads_, std::move(reads));
    problem_.feed(writes_, std::move(writes));
    return tokens;
}

std::vector<int32_t> StateSlots::newest_first(int64_t sequences, int64_t snapshots) const {
    std::vector<int32_t> slots;
    for (int64_t age = 0; age < snapshots; age++)
        for (int64_t s = 0; s < sequences; s++)
            slots.push_back(static_cast<int32_t>(readable_ + (s + 1) * snapshots - 1 - age));
    return slots;
}

ScanSetup delta_net_setup(int64_t heads, int64_t groups, int64_t value_size, int64_t key_size) {
    const float scale = 1 / std::sqrt(static_cast<float>(key_size));
    return {{.delta_rule = true, .cycle_groups = true, .norm_epsilon = 1e-6f, .scale = scale},
            heads,
            groups,
            value_size,
            key_size};
}

ScanSetup mamba2_setup(int64_t heads, int64_t groups, int64_t value_size, int64_t key_size) {
    return {.heads = heads, .groups = groups, .value_size = value_size, .key_size = key_size, .skip = true};
}

Problem scan_problem(const ScanSetup& setup, const std::vector<StateBatch>& batches, Random& random) {
    Problem problem;
    const StateSlots slots(problem, batches, {setup.heads, setup.value_size, setup.key_size});
    const bool may_round = problem.bounds.sequence_tokens > max_decode_tokens && !setup.scan.token_by_token;
    problem.tolerance = may_round ? f16_tolerance : f32_tolerance;

    const int64_t gate_count = (setup.steps_by_column ? setup.key_size : 1) + setup.scan.delta_rule;
    const Value values = problem.step_input(Format::f32, {Symbol::tokens, setup.heads, setup.value_size});
    const Value queries = problem.step_input(Format::f32, {Symbol::tokens, setup.groups, setup.key_size});
    const Value keys = problem.step_input(Format::f32, {Symbol::tokens, setup.groups, setup.key_size});
    const Value gates = problem.step_input(Format::f32, {Symbol::tokens, setup.heads, gate_count});
    const int64_t rate_count = setup.rates_by_column ? setup.key_size : 1;
    std::vector<float> rates(setup.heads * rate_count);
    for (size_t i = 0; i < rates.size(); i++)
        rates[i] = -setup.highest_rate * std::pow(1e-3f, static_cast<float>(i) / static_cast<float>(rates.size()));
    const auto for_heads = [&](bool wanted) {
        return wanted ? problem.constant({setup.heads}, random.bell(setup.heads)) : Value{};
    };
    slots.add_outputs(problem.graph.apply_all(
        setup.scan, slots.inputs(values, {queries, keys, gates, problem.constant({setup.heads, rate_count}, rates),
                                          for_heads(setup.raw_gates), for_heads(setup.skip)})));

    // The delta rule is stable only while keys are not much longer than 1.
    const bool short_keys = setup.scan.delta_rule && !setup.scan.norm_epsilon;
    const float key_deviation = short_keys ? 0.8f / std::sqrt(static_cast<float>(setup.key_size)) : 1;
    for (const StateBatch& batch : batches) {
        const int64_t tokens = slots.add_launch(batch, random.bell(slots.readable_elements(), setup.magnitude));
        problem.feed(values, random.bell(tokens * values.type.inner_elements(), setup.magnitude));
        // After a SiLU, real queries and keys have a positive mean, and so are far from orthogonal.
        problem.feed(queries, random.uniform(tokens * keys.type.inner_elements(), -1, 2));
        problem.feed(keys, random.uniform(tokens * keys.type.inner_elements(), -key_deviation, 2 * key_deviation));
        const int64_t count = tokens * gates.type.inner_elements();
        problem.feed(gates, setup.raw_gates ? random.bell(count, 1.5f) : random.uniform(count, 0, 1));
    }
    return problem;
}

}  // namespace skiff::checks
