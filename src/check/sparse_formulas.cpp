#include "check/sparse_formulas.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "check/formulas.h"

namespace skiff::checks {
namespace {

// In ascending order of place.
std::vector<int64_t> best_places(std::span<const double> values, int64_t k) {
    std::vector<int64_t> places(values.size());
    std::iota(places.begin(), places.end(), 0);
    const auto rank = [&](int64_t place) { return std::isnan(values[place]) ? -INFINITY : values[place]; };
    std::ranges::stable_sort(places, [&](int64_t a, int64_t b) { return rank(a) > rank(b); });
    places.resize(std::min(k, std::ssize(places)));
    std::ranges::sort(places);
    return places;
}

struct Token {
    int64_t index, position, first_entry;
};

std::vector<Token> tokens_of(const Tensor& sequences) {
    std::vector<Token> tokens;
    for (int64_t at = 0; at < std::ssize(sequences.values); at += sequences.width()) {
        const int64_t first = sequences.index(at), count = sequences.index(at + 1), length = sequences.index(at + 2);
        for (int64_t i = 0; i < count; i++) tokens.push_back({first + i, length - count + i, sequences.index(at + 3)});
    }
    return tokens;
}

// All heads of an entry.
Result<const float*> cached_row(const Tensor& plane, const Tensor& page_table, const Token& token, int64_t entry) {
    const int64_t page = page_table.index(token.first_entry + entry / page_tokens);
    const auto found = plane.cache->rows.find(page * page_tokens + entry % page_tokens);
    if (found == plane.cache->rows.end()) return fail("entry {} was never written", entry);
    return found->second;
}

double product(const double* query, const float* key, int64_t width) {
    return std::inner_product(query, query + width, key, 0.0);
}

struct KeyAndValue {
    const float *key, *value;
};

Result<std::vector<KeyAndValue>> attended(const op::SparseAttention& op, const NodeTensors& node, const Token& token) {
    using enum op::SparseAttention::Input;
    const int64_t visible = node.has(keys) ? (token.position + 1) / op.tokens_per_entry : 0;
    std::vector<bool> is_chosen(visible / op.run, !node.has(chosen));
    for (int64_t i = 0; node.has(chosen) && i < node.in(chosen).width(); i++) {
        const int64_t number = node.in(chosen).index(token.index * node.in(chosen).width() + i);
        if (number >= 0 && number < std::ssize(is_chosen)) is_chosen[number] = true;
    }
    is_chosen.push_back(true);

    std::vector<KeyAndValue> rows;
    for (int64_t entry = 0; entry < visible; entry++) {
        if (!is_chosen[entry / op.run]) continue;
        SKIFF_ASSIGN(const float* key, cached_row(node.in(keys), node.in(page_table), token, entry));
        SKIFF_ASSIGN(const float* value,
                     cached_row(node.in(node.has(values) ? values : keys), node.in(page_table), token, entry));
        rows.push_back({key, value});
    }
    for (int64_t at = token.position; node.has(recent) && at >= 0 && at > token.position - op.window; at--) {
        SKIFF_ASSIGN(const float* key, cached_row(node.in(recent), node.in(recent_table), token, at));
        rows.push_back({key, key});
    }
    return rows;
}

}  // namespace

Status evaluate_op(const op::HyperWeights& op, const NodeTensors& node) {
    const int64_t n = op.streams;
    const Tensor& x = node.in(op.x);
    for (int64_t t = 0; t < x.shape[0]; t++) {
        const auto z = [&](int64_t i) {
            return x.values[t * x.width() + i] * node.in(op.scales).values[std::min<int64_t>(i / n, 2)] +
                   node.in(op.base).values[i];
        };
        const std::span carries(&node.out(op.carries).values[t * n * n], n * n);
        for (int64_t from = 0; from < n; from++) {
            node.out(op.reads).values[t * n + from] = sigmoid(z(from)) + op.epsilon;
            node.out(op.writes).values[t * n + from] = 2 * sigmoid(z(n + from));
            for (int64_t to = 0; to < n; to++) carries[from * n + to] = z((2 + from) * n + to);
            softmax(carries.subspan(from * n, n));
        }
        for (double& carry : carries) carry += op.epsilon;
        for (int64_t step = 1; step < 2 * op.iterations; step++) {
            const auto line = [&](int64_t at) { return step % 2 ? at % n : at / n; };
            Values sums(n, op.epsilon);
            for (int64_t at = 0; at < n * n; at++) sums[line(at)] += carries[at];
            for (int64_t at = 0; at < n * n; at++) carries[at] /= sums[line(at)];
        }
    }
    return {};
}

Status evaluate_op(const op::GatedSum& op, const NodeTensors& node) {
    const Tensor& x = node.in(op.x);
    for (int64_t at = 0, width = x.width(); at < std::ssize(x.values); at++)
        node.out().values[at / width / x.shape[1] * width + at % width] +=
            op.scale * x.values[at] * sigmoid(node.in(op.gates).values[at]);
    return {};
}

Status evaluate_op(const op::HyperUpdate& op, const NodeTensors& node) {
    const Tensor& streams = node.in(op.streams);
    const int64_t n = streams.shape[1], width = streams.width();
    for (int64_t at = 0; at < std::ssize(streams.values); at++) {
        const int64_t t = at / width / n, to = at / width % n, column = at % width;
        double sum = node.in(op.x).values[t * width + column] * node.in(op.writes).values[t * n + to];
        for (int64_t from = 0; from < n; from++)
            sum += streams.values[(t * n + from) * width + column] *
                   node.element_or(op.carries, (t * n + from) * n + to, from == to);
        node.out().values[at] = sum;
    }
    return {};
}

Status evaluate_op(const op::TopK& op, const NodeTensors& node) {
    const Tensor& x = node.in(op.x);
    for (int64_t t = 0; t < x.shape[0]; t++)
        std::ranges::copy(best_places(std::span(&x.values[t * x.width()], x.width()), op.k),
                          &node.out().values[t * op.k]);
    return {};
}

Status evaluate_op(const op::Delay& op, const NodeTensors& node) {
    Tensor& out = node.out();
    std::ranges::fill(out.values, op.fill);
    for (const Token& token : tokens_of(node.in(op.sequences))) {
        if (token.position < op.distance) continue;
        SKIFF_ASSIGN(const float* row,
                     cached_row(node.in(op.plane), node.in(op.page_table), token, token.position - op.distance));
        std::copy_n(row, out.width(), &out.values[token.index * out.width()]);
    }
    return {};
}

Status evaluate_op(const op::PoolTokens& op, const NodeTensors& node) {
    const int64_t width = node.out().width(), stored_width = node.in(op.values).width();
    for (const Token& token : tokens_of(node.in(op.sequences))) {
        if ((token.position + 1) % op.ratio != 0) continue;
        const int64_t start = token.position + 1 - op.ratio;
        node.out(op.starts).values[token.index] = static_cast<double>(start);
        for (int64_t i = 0; i < width; i++) {
            Values members, shares;
            for (int64_t at = op.overlap && start > 0 ? start - op.ratio : start; at <= token.position; at++) {
                const int64_t column = at < start ? i : stored_width - width + i;
                SKIFF_ASSIGN(const float* row, cached_row(node.in(op.values), node.in(op.page_table), token, at));
                members.push_back(row[column]);
                shares.push_back(0);
                if (!node.has(op.gates)) continue;
                SKIFF_ASSIGN(row, cached_row(node.in(op.gates), node.in(op.page_table), token, at));
                shares.back() = row[column] + node.element_or(op.gate_bias, at % op.ratio * stored_width + column, 0);
            }
            softmax(shares);
            node.out().values[token.index * width + i] =
                std::inner_product(members.begin(), members.end(), shares.begin(), 0.0);
        }
    }
    return {};
}

Status evaluate_op(const op::Indexer& op, const NodeTensors& node) {
    const Tensor& queries = node.in(op.queries);
    const int64_t heads = queries.shape[1], width = queries.width();
    std::ranges::fill(node.out(op.entries).values, -1);
    std::ranges::fill(node.out(op.scores).values, -INFINITY);
    for (const Token& token : tokens_of(node.in(op.sequences))) {
        Values scores((token.position + 1) / op.tokens_per_entry);
        for (int64_t j = 0; j < std::ssize(scores); j++) {
            SKIFF_ASSIGN(const float* key, cached_row(node.in(op.keys), node.in(op.page_table), token, j));
            for (int64_t row = token.index * heads; row < (token.index + 1) * heads; row++)
                scores[j] += node.element_or(op.weights, row, 1) *
                             std::max(0.0, product(&queries.values[row * width], key, width));
        }
        for (int64_t at = token.index * op.k; const int64_t place : best_places(scores, op.k)) {
            node.out(op.entries).values[at] = static_cast<double>(place);
            node.out(op.scores).values[at++] = scores[place];
        }
    }
    return {};
}

Status evaluate_op(const op::SparseAttention& op, const NodeTensors& node) {
    const Tensor& queries = node.in(op.queries);
    const int64_t heads = queries.shape[1], width = queries.width();
    const int64_t sharing = heads / node.in(node.has(op.keys) ? op.keys : op.recent).shape[1];
    const int64_t value_stride = node.has(op.values) ? op.value_size : width;
    for (const Token& token : tokens_of(node.in(op.sequences))) {
        SKIFF_ASSIGN(const std::vector<KeyAndValue> rows, attended(op, node, token));
        for (int64_t head = 0; head < heads && !rows.empty(); head++) {
            const int64_t row = token.index * heads + head;
            Values shares(rows.size() + 1, node.element_or(op.sinks, head, -INFINITY));
            for (size_t j = 0; j < rows.size(); j++)
                shares[j] =
                    op.scale * product(&queries.values[row * width], rows[j].key + head / sharing * width, width);
            softmax(shares);
            double* result = &node.out().values[row * op.value_size];
            for (size_t j = 0; j < rows.size(); j++)
                for (int64_t i = 0; i < op.value_size; i++)
                    result[i] += shares[j] * rows[j].value[head / sharing * value_stride + i];
        }
    }
    return {};
}

Status evaluate_op(const op::NgramEmbedding& op, const NodeTensors& node) {
    const Tensor& tokens = node.in(op.tokens);
    auto out = node.out().values.begin();
    for (int64_t t = 0; t < tokens.shape[0]; t++) {
        Values ids(&tokens.values[t * tokens.width()], &tokens.values[t * tokens.width()] + tokens.width());
        std::fill(std::find(ids.begin() + 1, ids.end(), op.separator), ids.end(), op.separator);
        for (const op::NgramEmbedding::Head& head : op.heads) {
            uint64_t hash = 0;
            for (int64_t i = 0; i < head.length; i++) hash ^= static_cast<uint64_t>(ids[i]) * op.multipliers[i];
            const int64_t row = head.first_row + static_cast<int64_t>(hash % head.rows);
            out = std::ranges::copy(node.matrix_rows(op.table, row, 1), out).out;
        }
    }
    return {};
}

}  // namespace skiff::checks
