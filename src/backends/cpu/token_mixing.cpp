// The ops that mix a token's streams, or the token with those just before it.
#include <cmath>
#include <numeric>

#include "backends/cpu/planes.h"
#include "backends/cpu/tuned.h"

namespace skiff::cpu {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each line of a square matrix by its sum.
void normalize_lines(float* matrix, int64_t size, int64_t line_stride, int64_t step, float epsilon) {
    for (float* line = matrix; line < matrix + size * line_stride; line += line_stride) {
        float sum = 0;
        for (int64_t i = 0; i < size; i++) sum += line[i * step];
        for (int64_t i = 0; i < size; i++) line[i * step] /= sum + epsilon;
    }
}

void hyper_weights(const SparseRoutines&, const Call& call) {
    const auto& op = call.op<op::HyperWeights>();
    const int64_t n = op.streams, width = (2 + n) * n;
    call.for_rows(call.rows(call.output_type()), 8 * width * op.iterations, [&](int64_t token, int) {
        const auto z = [&](int part, int64_t i) {
            return call.input(op.x)[token * width + i] * call.input(op.scales)[part] + call.input(op.base)[i];
        };
        float* carries = call.output(op.carries) + token * n * n;
        for (int64_t from = 0; from < n; from++) {
            call.output(op.reads)[token * n + from] = sigmoid(z(0, from)) + op.epsilon;
            call.output(op.writes)[token * n + from] = 2 * sigmoid(z(1, n + from));
            const std::span row(carries + from * n, n);
            for (int64_t to = 0; to < n; to++) row[to] = z(2, (2 + from) * n + to);
            const float highest = std::ranges::max(row);
            for (float& carry : row) carry = std::exp(carry - highest);
            const float total = std::accumulate(row.begin(), row.end(), 0.0f);
            for (float& carry : row) carry = carry / total + op.epsilon;
        }
        for (int64_t iteration = 0; iteration < op.iterations; iteration++) {
            if (iteration > 0) normalize_lines(carries, n, n, 1, op.epsilon);
            normalize_lines(carries, n, 1, n, op.epsilon);
        }
    });
}

void gated_sum(const SparseRoutines& routines, const Call& call) {
    const auto& op = call.op<op::GatedSum>();
    const int64_t n = call.input_type(op.x).size(1), width = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), n * width, [&](int64_t token, int) {
        routines.gated_sum(call.input(op.x) + token * n * width, call.input(op.gates) + token * n * width, n, width,
                           op.scale, call.output() + token * width);
    });
}

void hyper_update(const SparseRoutines& routines, const Call& call) {
    using enum op::HyperUpdate::Input;
    const int64_t n = call.output_type().size(1), width = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        const float* matrix = call.input(carries);
        const int64_t token = row / n;
        float* y = call.output() + row * width;
        routines.add_scaled(call.input(x) + token * width, call.input(writes)[row],
                            matrix ? nullptr : call.input(streams) + row * width, width, y);
        for (int64_t from = token * n; matrix && from < (token + 1) * n; from++)
            routines.add_scaled(call.input(streams) + from * width, matrix[from * n + row % n], y, width, y);
    });
}

void delay(const SparseRoutines&, const Call& call) {
    const auto& op = call.op<op::Delay>();
    const int64_t width = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t token, int) {
        const auto [position, first_entry] = locate_token(call, op.sequences, token);
        float* y = call.output() + token * width;
        if (position < op.distance)
            std::fill_n(y, width, op.fill);
        else
            std::copy_n(PlaneRows(call, op.plane, op.page_table, first_entry).floats(position - op.distance), width, y);
    });
}

void pool_run(const Call& call, int64_t first_entry, int64_t start, float* y) {
    constexpr int64_t piece = 64;
    const auto& op = call.op<op::PoolTokens>();
    const bool gated = call.input(op.gates) != nullptr;
    const PlaneRows values(call, op.values, op.page_table, first_entry);
    const PlaneRows gates(call, gated ? op.gates : op.values, op.page_table, first_entry);
    const int64_t width = call.output_type().width(), stored_width = values.type().width();
    const float* bias = call.input(op.gate_bias);
    for (int64_t first = 0; first < width; first += piece) {
        const auto for_members = [&](const auto& body) {
            for (int64_t at = op.overlap && start > 0 ? start - op.ratio : start; at < start + op.ratio; at++) {
                const int64_t column = first + (at < start ? 0 : stored_width - width);
                const float *value = values.floats(at) + column, *gate = gates.floats(at) + column;
                const int64_t bias_at = at % op.ratio * stored_width + column;
                for (int64_t i = 0; i < std::min(piece, width - first); i++)
                    body(i, value[i], gated ? gate[i] + (bias ? bias[bias_at + i] : 0) : 0);
            }
        };
        float maxima[piece], totals[piece] = {}, sums[piece] = {};
        std::ranges::fill(maxima, -INFINITY);
        for_members([&](int64_t i, float, float gate) { maxima[i] = std::max(maxima[i], gate); });
        for_members([&](int64_t i, float value, float gate) {
            const float share = std::exp(gate - maxima[i]);
            totals[i] += share;
            sums[i] += share * value;
        });
        for (int64_t i = 0; i < std::min(piece, width - first); i++) y[first + i] = sums[i] / totals[i];
    }
}

void pool_tokens(const SparseRoutines&, const Call& call) {
    const auto& op = call.op<op::PoolTokens>();
    const int64_t width = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t token, int) {
        const auto [position, first_entry] = locate_token(call, op.sequences, token);
        const bool ends_run = (position + 1) % op.ratio == 0;
        call.output<int32_t>(op.starts)[token] = ends_run ? static_cast<int32_t>(position + 1 - op.ratio) : 0;
        if (ends_run)
            pool_run(call, first_entry, position + 1 - op.ratio, call.output() + token * width);
        else
            std::fill_n(call.output() + token * width, width, 0.0f);
    });
}

void ngram_embedding(const SparseRoutines&, const Call& call) {
    const auto& op = call.op<op::NgramEmbedding>();
    const TensorType& table = call.input_type(op.table);
    const int64_t heads = std::ssize(op.heads), width = table.width(), length = call.input_type(op.tokens).width();
    call.for_rows(call.rows(call.output_type()) * heads, width, [&](int64_t item, int) {
        const op::NgramEmbedding::Head& head = op.heads[item % heads];
        const float* ids = call.input(op.tokens) + item / heads * length;
        uint64_t hash = 0;
        bool separated = false;
        for (int64_t i = 0; i < head.length; i++) {
            const int64_t id = separated ? op.separator : std::lrint(ids[i]);
            separated = i > 0 && id == op.separator;
            hash ^= id * op.multipliers[i];
        }
        const int64_t row = head.first_row + static_cast<int64_t>(hash % head.rows);
        decode(table.format, call.input<std::byte>(op.table) + row * stored_bytes(table.format, width),
               std::span(call.output() + item * width, width));
    });
}

}  // namespace

std::optional<Kernel> token_mixing_kernel(const Machine& machine, const Node& node) {
    const auto kernel = [&](void (*run)(const SparseRoutines&, const Call&)) {
        return make_kernel(std::string(op_name(node.op)),
                           [run, &routines = machine.routines.sparse](const Call& call) { run(routines, call); });
    };
    if (node.as<op::HyperWeights>()) return kernel(hyper_weights);
    if (node.as<op::GatedSum>()) return kernel(gated_sum);
    if (node.as<op::HyperUpdate>()) return kernel(hyper_update);
    if (node.as<op::Delay>()) return kernel(delay);
    if (node.as<op::PoolTokens>()) return kernel(pool_tokens);
    if (node.as<op::NgramEmbedding>() && node.inputs[op::NgramEmbedding::table].type.layout == Layout::plain)
        return kernel(ngram_embedding);
    return std::nullopt;
}

}  // namespace skiff::cpu
