// The ops that mix a token's streams, or the token with those just before it.
#include <cmath>

#include "kernels/portable/kernels.h"
#include "kernels/portable/matrix.h"
#include "kernels/portable/planes.h"

namespace skiff::portable {
namespace {

constexpr int mixing_group_size = 128;

// Divides each line of a square matrix by its sum.
void normalize_lines(const Array<F32>& matrix, int size, int line_stride, int step, float epsilon) {
    for (int first = 0; first < size * line_stride; first += line_stride) {
        F32 sum = matrix[first];
        for (int i = 1; i < size; i++) sum = sum + matrix[first + i * step];
        const F32 inverse = 1 / (sum + epsilon);
        for (int i = 0; i < size; i++) matrix[first + i * step] *= inverse;
    }
}

}  // namespace

// One invocation for each token, with the matrix in its registers.
Launches build(const op::HyperWeights& op, const Job& job) {
    Launch launch(job, "hyper_weights", 64);
    const auto x = launch.input<F32>(op.x), scales = launch.input<F32>(op.scales), base = launch.input<F32>(op.base);
    const auto reads = launch.bind<Output<F32>>({Argument::output, op.reads});
    const auto writes = launch.bind<Output<F32>>({Argument::output, op.writes});
    const auto carries = launch.bind<Output<F32>>({Argument::output, op.carries});
    const auto n = static_cast<int>(op.streams);
    return {launch.for_each(job.output().shape[0], 1, [&](Index token) {
        const auto z = [&](int part, int i) { return fma(x[token * ((2 + n) * n) + i], scales[part], base[i]); };
        const Array<F32> matrix(n * n, 0);
        for (int from = 0; from < n; from++) {
            reads[token * n + from] = sigmoid(z(0, from)) + op.epsilon;
            writes[token * n + from] = 2 * sigmoid(z(1, n + from));
            std::vector<F32> row;
            F32 highest = -INFINITY, total = 0;
            for (int to = 0; to < n; to++) highest = max(highest, row.emplace_back(z(2, (2 + from) * n + to)));
            for (F32& carry : row) total = total + (carry = exp(carry - highest));
            for (int to = 0; to < n; to++) matrix[from * n + to] = row[to] / total + op.epsilon;
        }
        normalize_lines(matrix, n, 1, n, op.epsilon);
        loop(1, op.iterations, 1, [&](U32) {
            normalize_lines(matrix, n, n, 1, op.epsilon);
            normalize_lines(matrix, n, 1, n, op.epsilon);
        });
        for (int i = 0; i < n * n; i++) carries[token * (n * n) + i] = matrix[i];
    })};
}

Launches build(const op::GatedSum& op, const Job& job) {
    Launch launch(job, "gated_sum", mixing_group_size);
    const auto x = launch.input<F32>(op.x), gates = launch.input<F32>(op.gates);
    const Output<F32> output = launch.output();
    const int64_t n = job.input(op.x).size(1), width = job.output().width();
    return {launch.for_each(job.output().shape[0], width, [&](Index element) {
        const Index first = element + element / width * ((n - 1) * width);
        F32 sum = 0;
        for (int64_t at = 0; at < n * width; at += width) sum = fma(x[first + at], sigmoid(gates[first + at]), sum);
        output[element] = sum * op.scale;
    })};
}

// An invocation takes one column of all streams, so that each is read once.
Launches build(const op::HyperUpdate& op, const Job& job) {
    Launch launch(job, "hyper_update", mixing_group_size);
    const auto x = launch.input<F32>(op.x), streams = launch.input<F32>(op.streams),
               writes = launch.input<F32>(op.writes);
    const auto carries = launch.optional_input<F32>(op.carries);
    const Output<F32> output = launch.output();
    const int64_t n = job.output().size(1), width = job.output().width();
    return {launch.for_each(job.output().shape[0], width, [&](Index element) {
        const Index token = element / width, first = element + token * ((n - 1) * width);
        std::vector<F32> before;
        before.reserve(n);
        for (int64_t from = 0; from < n; from++) before.push_back(streams[first + from * width]);
        for (int64_t to = 0; to < n; to++) {
            F32 sum = fma(x[element], writes[token * n + to], carries ? 0 : before[to]);
            for (int64_t from = 0; carries && from < n; from++)
                sum = fma(before[from], (*carries)[token * (n * n) + (from * n + to)], sum);
            output[first + to * width] = sum;
        }
    })};
}

Launches build(const op::Delay& op, const Job& job) {
    Launch launch(job, "delay", mixing_group_size);
    const auto plane = launch.input<F32>(op.plane);
    const SequenceTable sequences(launch, job, op.sequences);
    const auto page_table = launch.input<U32>(op.page_table);
    const Output<F32> output = launch.output();
    const int64_t width = job.output().width();
    return {launch.for_each(job.output().shape[0], width, [&](Index element) {
        const TokenPlace place = sequences.locate(U32(element / width));
        Var<F32> value(op.fill);
        when(place.position >= op.distance, [&] {
            const Index row = slot_of(page_table, place.first_entry, place.position - op.distance);
            value = plane[row * width + element % width];
        });
        output[element] = value;
    })};
}

Launches build(const op::PoolTokens& op, const Job& job) {
    Launch launch(job, "pool_tokens", mixing_group_size);
    const auto values = launch.input<F32>(op.values);
    const auto gates = launch.optional_input<F32>(op.gates), gate_bias = launch.optional_input<F32>(op.gate_bias);
    const SequenceTable sequences(launch, job, op.sequences);
    const auto page_table = launch.input<U32>(op.page_table);
    const Output<F32> entries = launch.output();
    const auto starts = launch.bind<Output<U32>>({Argument::output, op.starts});
    const int64_t width = job.output().width(), stored_width = job.input(op.values).width();
    return {launch.for_each(job.output().shape[0], width, [&](Index element) {
        const U32 token = U32(element / width), own_column = U32(element % width);
        const TokenPlace place = sequences.locate(token);
        const U32 end = place.position + 1;
        const Bool ends_run = end % op.ratio == 0;
        const U32 start = choose(ends_run, end - op.ratio, 0);
        Var<F32> highest(-INFINITY), total(0), sum(0);
        loop(op.overlap ? max(start, op.ratio) - op.ratio : start, choose(ends_run, end, 0), 1, [&](U32 at) {
            const U32 column = own_column + choose(at < start, U32(0), U32(stored_width - width));
            const Index stored = Index(slot_of(page_table, place.first_entry, at)) * stored_width + column;
            F32 gate = gates ? (*gates)[stored] : 0;
            if (gates && gate_bias) gate = gate + (*gate_bias)[Index(at % op.ratio) * stored_width + column];
            const F32 shift = max(highest, gate), kept = exp(highest - shift), share = exp(gate - shift);
            highest = shift;
            total = fma(total, kept, share);
            sum = fma(sum, kept, share * values[stored]);
        });
        entries[element] = choose(ends_run, sum.get() / total, 0);
        when(own_column == 0, [&] { starts[token] = start; });
    })};
}

// One invocation for each run of each head's row.
Launches build(const op::NgramEmbedding& op, const Job& job) {
    Launch launch(job, "ngram_embedding", 64);
    const Matrix table(launch, job, op.table);
    const auto tokens = launch.input<F32>(op.tokens);
    const Output<F32> output = launch.output();
    const int64_t heads = std::ssize(op.heads), runs = ceil_div(table.width(), run_length);
    const int64_t length = job.input(op.tokens).width();
    return {launch.for_each(job.output().shape[0], heads * runs, [&](Index item) {
        const Index token = item / (heads * runs);
        const U32 head = U32(item / runs % heads), column = U32(item % runs) * run_length;
        std::vector<Index> hashes = {0};  // by length
        Bool separated = false;
        for (int64_t i = 0; i < length; i++) {
            const U32 id = choose(separated, U32(op.separator), U32(tokens[token * length + i]));
            if (i > 0) separated = id == op.separator;
            hashes.push_back(hashes.back() ^ Index(id) * op.multipliers[i]);
        }
        Var<Index> row(0);
        for (int64_t i = 0; i < heads; i++) {
            const op::NgramEmbedding::Head& own = op.heads[i];
            when(head == i, [&] { row = hashes[own.length] % own.rows + own.first_row; });
        }
        const Run values = table.load(row, column);
        for (int i = 0; i < run_length; i++)
            when(column + i < table.width(), [&] { output[item / runs * table.width() + column + i] = values[i]; });
    })};
}

}  // namespace skiff::portable
