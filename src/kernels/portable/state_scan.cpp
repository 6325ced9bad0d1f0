// StateScan token by token. The rows of a head's matrix do not depend on each other. A team keeps one in registers, so
// the state is read once, and written once for each token that wants it.
#include "kernels/portable/state_scan.h"

#include <algorithm>

#include "graph/model_graph.h"
#include "kernels/portable/sequences.h"

namespace skiff::portable {
namespace {

using op::StateScan;
using Elements = std::vector<F32>;

// How a team shares a row: its members take runs of one or four columns in turn.
class RowShare {
public:
    explicit RowShare(int64_t width)
        : width_(static_cast<int>(width)),
          run_(width % 4 == 0 ? 4 : 1),
          team_size_(std::min<int>(std::bit_floor<unsigned>(width_ / run_), width > 256 ? 32 : 8)),
          size_(static_cast<int>(round_up(width, team_size_ * run_)) / team_size_) {}

    int team_size() const { return team_size_; }
    int size() const { return size_; }
    // Past the row's end, the last run again.
    U32 column(int i) const { return min(run_start(i - i % run_), width_ - run_) + i % run_; }

    // Zeros past the row's end.
    template <class Buffer>
    Elements load(const Buffer& buffer, Index row) const {
        Elements elements;
        for (int i = 0; i < size_; i += run_) {
            const Index position = row + (may_overhang(i) ? column(i) : run_start(i));
            const F32 zero = 0;
            const Four<F32> words = run_ == 4 ? buffer.load4(position) : Four<F32>{buffer[position], zero, zero, zero};
            for (int j = 0; j < run_; j++)
                elements.push_back(may_overhang(i) ? choose(run_start(i) < width_, words[j], zero) : words[j]);
        }
        return elements;
    }

    void store(const Output<F32>& buffer, Index row, const Array<F32>& elements) const {
        for (int i = 0; i < size_; i += run_) {
            when(run_start(i) < width_, [&] {
                if (run_ == 1) return buffer[row + run_start(i)] = elements[i];
                buffer.store4(row + run_start(i), {elements[i], elements[i + 1], elements[i + 2], elements[i + 3]});
            });
        }
    }

private:
    U32 run_start(int i) const { return invocation() % team_size_ * run_ + i * team_size_; }
    bool may_overhang(int i) const { return (i + run_) * team_size_ > width_; }

    int width_, run_, team_size_, size_;
};

template <class Left>
F32 dot(const Left& left, const Elements& right) {
    F32 sum = 0;
    for (size_t i = 0; i < right.size(); i++) sum = fma(left[i], right[i], sum);
    return sum;
}

PortableLaunch token_launch(const StateScan& op, const Job& job, bool only_short) {
    constexpr int group_size = 128;
    const ScanSizes sizes(op, job.node.inputs);
    const RowShare share(sizes.key_size);
    const int64_t rows = sizes.heads * sizes.value_size, group_rows = group_size / share.team_size();
    const int64_t row_groups = ceil_div(rows, group_rows);
    Launch launch(job, "scan_tokens", group_size);
    const Sequences sequences(launch, job);
    const Slots slots(launch, job);
    const ScanGates gates(launch, job, op);
    const Input<F32> queries = launch.input<F32>(StateScan::queries), keys = launch.input<F32>(StateScan::keys);
    const Input<F32> values = launch.input<F32>(StateScan::values);
    const auto skip = launch.optional_input<F32>(StateScan::skip);
    const auto result = launch.bind<Output<F32>>({Argument::output, StateScan::result});

    const U32 sequence = workgroup_index() / row_groups;
    const U32 own_row = workgroup_index() % row_groups * group_rows + invocation() / share.team_size();
    const U32 row = min(own_row, rows - 1), head = row / sizes.value_size;
    const Index row_start = Index(row) * sizes.key_size;
    const Array<F32> state(share.size(), 0);

    const auto advance = [&](U32 token, const Elements& rates, F32 skipped) {
        const Index vector = (Index(token) * sizes.groups + sizes.group_of(head)) * sizes.key_size;
        const Elements q = share.load(queries, vector), k = share.load(keys, vector);
        const F32 v = values[Index(token) * rows + row], step = gates.step(token, head, 0);
        const F32 strength = gates.strength(token, head, step), head_decay = exp(step * rates[0]);
        for (int i = 0; i < share.size(); i++) {
            const F32 own_step = sizes.steps > 1 ? gates.step(token, head, share.column(i)) : step;
            state[i] *= sizes.decays_by_column() ? exp(own_step * rates[i % rates.size()]) : head_decay;
        }

        Elements sums;
        if (op.norm_epsilon) sums = {dot(q, q), dot(k, k)};
        if (op.delta_rule) sums.push_back(dot(state, k));
        if (!sums.empty()) team_reduce(Reduction::sum, share.team_size(), sums);
        const F32 query_scale = op.norm_epsilon ? op.scale / sqrt(sums[0] + *op.norm_epsilon) : op.scale;
        const F32 key_scale = op.norm_epsilon ? 1 / sqrt(sums[1] + *op.norm_epsilon) : 1;
        const F32 added = strength * key_scale * (op.delta_rule ? v - key_scale * sums.back() : v);
        for (int i = 0; i < share.size(); i++) state[i] = fma(added, k[i], state[i]);

        const F32 recalled = team_reduce(Reduction::sum, share.team_size(), dot(state, q));
        when(own_row < rows, [&] {
            when(invocation() % share.team_size() == 0,
                 [&] { result[Index(token) * rows + row] = fma(skipped, v, query_scale * recalled); });
            slots.written_by(token, [&](Index slot) { share.store(slots.state(), slot + row_start, state); });
        });
    };

    when(sequence < sequences.count(), [&] {
        const TokenSpan span = sequences.span(sequence);
        when(only_short ? span.count <= max_decode_tokens : true, [&] {
            slots.read_by(sequence, [&](Index slot) {
                const Elements stored = share.load(slots.state(), slot + row_start);
                for (int i = 0; i < share.size(); i++) state[i] = stored[i];
            });
            Elements rates;
            for (int i = 0; i < (sizes.rates > 1 ? share.size() : 1); i++)
                rates.push_back(gates.rate(head, share.column(i)));
            const F32 skipped = skip ? (*skip)[head] : 0;
            loop(span.first, span.first + span.count, 1, [&](U32 token) { advance(token, rates, skipped); });
        });
    });
    return launch.finish(job.input(StateScan::sequences).shape[0].bound(job.bounds) * row_groups);
}

}  // namespace

ScanGates::ScanGates(Launch& launch, const Job& job, const StateScan& op)
    : sizes_(op, job.node.inputs),
      delta_rule_(op.delta_rule),
      gates_(launch.input<F32>(StateScan::gates)),
      rates_(launch.input<F32>(StateScan::rates)),
      step_bias_(launch.optional_input<F32>(StateScan::step_bias)) {}

F32 ScanGates::gate(U32 token, U32 head, U32 index) const {
    return gates_[(Index(token) * sizes_.heads + head) * sizes_.gates + index];
}

F32 ScanGates::step(U32 token, U32 head, U32 column) const {
    const F32 value = gate(token, head, column);
    return step_bias_ ? softplus(value + (*step_bias_)[head]) : value;
}

F32 ScanGates::strength(U32 token, U32 head, F32 first_step) const {
    if (!delta_rule_) return first_step;
    const F32 value = gate(token, head, sizes_.steps);
    return step_bias_ ? sigmoid(value) : value;
}

int64_t scratch_bytes(const StateScan& op, const Job& job) {
    return scans_in_chunks(op, job) ? chunk_scratch_bytes(op, job) : 0;
}

Launches build(const StateScan& op, const Job& job) {
    const bool chunked = scans_in_chunks(op, job);
    Launches launches = chunked ? chunk_launches(op, job) : Launches();
    launches.push_back(token_launch(op, job, chunked));
    return launches;
}

}  // namespace skiff::portable
