#include "check/evaluate.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/numeric.h"
#include "check/array_formulas.h"
#include "check/expert_formulas.h"
#include "check/formulas.h"
#include "check/recurrent_formulas.h"
#include "check/sparse_formulas.h"

namespace skiff::checks {
namespace {

constexpr double hidden = -std::numeric_limits<double>::infinity();

template <class T>
double dot(const double* a, const T* b, int64_t count) {
    constexpr int lanes = 8;
    double sums[lanes] = {};
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes)
        for (int lane = 0; lane < lanes; lane++) sums[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) sums[0] += a[i] * b[i];
    return std::reduce(sums, sums + lanes);
}

Values widen(Format format, const std::byte* stored, int64_t count) {
    if (format == Format::i32) {
        Values values(count);
        for (int64_t i = 0; i < count; i++) values[i] = load_unaligned<int32_t>(stored + 4 * i);
        return values;
    }
    std::vector<float> floats(count);
    decode(format, stored, floats);
    return {floats.begin(), floats.end()};
}

double compute(const Expression& expression, const Values& operands, Values& stack) {
    using enum Expression::Function;
    stack.clear();
    const auto pop = [&] {
        const double top = stack.back();
        stack.pop_back();
        return top;
    };
    for (const Expression::Term& term : expression.terms()) {
        const double third = term.arguments() == 3 ? pop() : 0, right = term.arguments() >= 2 ? pop() : 0;
        switch (term.function) {
            case operand: stack.push_back(operands[term.operand]); break;
            case constant: stack.push_back(term.constant); break;
            case add: stack.back() += right; break;
            case subtract: stack.back() -= right; break;
            case multiply: stack.back() *= right; break;
            case divide: stack.back() /= right; break;
            case exp: stack.back() = std::exp(stack.back()); break;
            case sqrt: stack.back() = std::sqrt(stack.back()); break;
            case log: stack.back() = std::log(stack.back()); break;
            case tanh: stack.back() = std::tanh(stack.back()); break;
            case sigmoid: stack.back() = checks::sigmoid(stack.back()); break;
            case softplus: stack.back() = checks::softplus(stack.back()); break;
            case abs: stack.back() = std::abs(stack.back()); break;
            case sign: stack.back() = (stack.back() > 0) - (stack.back() < 0); break;
            case sin: stack.back() = std::sin(stack.back()); break;
            case cos: stack.back() = std::cos(stack.back()); break;
            case floor: stack.back() = std::floor(stack.back()); break;
            case detach: break;
            case less: stack.back() = stack.back() < right; break;
            case less_equal: stack.back() = stack.back() <= right; break;
            case equal: stack.back() = stack.back() == right; break;
            case where: stack.back() = stack.back() != 0 ? right : third; break;
            case min: stack.back() = std::fmin(stack.back(), right); break;
            case max: stack.back() = std::fmax(stack.back(), right); break;
        }
    }
    return stack.back();
}

// Where element `at` of the result lies in an operand that is broadcast to `shape`.
int64_t broadcast_index(int64_t at, const std::vector<int64_t>& shape, const std::vector<int64_t>& operand) {
    int64_t index = 0, stride = 1;
    for (auto size = shape.rbegin(), own = operand.rbegin(); own != operand.rend(); ++size, ++own) {
        if (*own != 1) index += at % *size * stride;
        at /= *size;
        stride *= *own;
    }
    return index;
}

// Computes one node's outputs, which have their shapes and are zero.
class NodeEvaluator : NodeTensors {
public:
    NodeEvaluator(const Node& node, std::vector<Tensor>& tensors) : NodeTensors(node, tensors), out_(out(0)) {}

    // The ops whose formulas have files of their own.
    template <class Kind>
    Status operator()(const Kind& kind) {
        return evaluate_op(kind, *this);
    }

    Status operator()(const op::View&) {
        out_.values = in(op::View::x).values;
        return {};
    }

    Status operator()(const op::Shortlist&) {
        const Tensor& logits = in(op::Shortlist::logits);
        const int64_t segments = op::Shortlist::segments(logits.width());
        auto result = out_.values.begin();
        for (int64_t list = 0; list < logits.shape[0] * segments; list++) {
            std::vector<std::pair<double, double>> ranked(op::Shortlist::kept, {-hidden, -1});  // -logit, token
            for (int64_t token = list % segments; token < logits.width(); token += segments) {
                const double logit = logits.values[list / segments * logits.width() + token];
                ranked.emplace_back(std::isfinite(logit) ? -logit : hidden, token);
            }
            std::ranges::sort(ranked);
            for (int i = 0; i < op::Shortlist::kept; i++) {
                *result++ = -ranked[i].first;
                *result++ = ranked[i].second;
            }
        }
        return {};
    }

    Status operator()(const op::Copy& copy) {
        const int64_t inner = node_.inputs[op::Copy::x].type.inner_elements();
        for (int64_t at = 0; at < std::ssize(out_.values); at++) {
            int64_t above = at, source = copy.offset;
            for (auto axis = copy.axes.rbegin(); axis != copy.axes.rend(); above /= axis->size, ++axis)
                source += above % axis->size * axis->stride;
            out_.values[at] = in(op::Copy::x).values[above * inner + source];
        }
        return {};
    }

    Status operator()(const op::Concat& concat) {
        for (int64_t at = 0, index = 0; at < std::ssize(out_.values); index++) {
            for (int slot = 0; slot < std::ssize(node_.inputs); slot++) {
                const int64_t run = concat.run_of(node_.inputs[slot].type);
                for (int64_t i = 0; i < run; i++) out_.values[at++] = in(slot).values[index * run + i];
            }
        }
        return {};
    }

    Status operator()(const op::HeadMatMul&) {
        const Tensor& x = in(op::HeadMatMul::x);
        const int64_t heads = x.shape[1], rows = out_.width(), width = x.width();
        for (int64_t h = 0; h < heads; h++) {
            const Values matrix = matrix_rows(op::HeadMatMul::weight, h * rows, rows);
            for (int64_t head = h; head < x.shape[0] * heads; head += heads)
                for (int64_t row = 0; row < rows; row++)
                    out_.values[head * rows + row] = dot(&x.values[head * width], &matrix[row * width], width);
        }
        return {};
    }

    Status operator()(const op::ResidualNorm&) { return fail("it is fused"); }

    Status operator()(const op::Elementwise& elementwise) {
        Values operands(node_.inputs.size()), stack;
        for (int64_t at = 0; at < std::ssize(out_.values); at++) {
            for (int i = 0; i < std::ssize(operands); i++)
                operands[i] = in(i).values[broadcast_index(at, out_.shape, in(i).shape)];
            out_.values[at] = compute(elementwise.expression, operands, stack);
        }
        return {};
    }

    Status operator()(const op::Sum&) {
        const Tensor& x = in(op::Sum::x);
        for (size_t at = 0; at < x.values.size(); at++) out_.values[at / x.width()] += x.values[at];
        return {};
    }

    Status operator()(const op::Gather&) {
        const Tensor& indices = in(op::Gather::indices);
        for (int64_t t = 0; t < indices.shape[0]; t++) {
            const int64_t row = indices.index(t);
            if (row < 0 || row >= in(op::Gather::table).shape[0]) return fail("index {} is out of range", row);
            std::ranges::copy(matrix_rows(op::Gather::table, row, 1), &out_.values[t * out_.width()]);
        }
        return {};
    }

    Status operator()(const op::Norm& norm) {
        const int64_t width = out_.width();
        out_.values = in(op::Norm::x).values;
        for (size_t at = 0; at < out_.values.size(); at += width) {
            double* row = &out_.values[at];
            const double mean = norm.centered ? std::reduce(row, row + width) / width : 0;
            for (int64_t i = 0; i < width; i++) row[i] -= mean;
            const double deviation = std::sqrt(dot(row, row, width) / width + norm.epsilon);
            for (int64_t i = 0; i < width; i++)
                row[i] = row[i] / deviation * element_or(op::Norm::weight, i, 1) + element_or(op::Norm::bias, i, 0);
        }
        return {};
    }

    Status operator()(const op::Activation& activation) {
        for (int64_t at = 0; at < std::ssize(out_.values); at++) {
            out_.values[at] =
                activate(activation, in(op::Activation::x).values[at], element_or(op::Activation::up, at, 1));
        }
        return {};
    }

    Status operator()(const op::MatMul&) {
        constexpr int64_t tile_rows = 8;
        const Tensor& x = in(op::MatMul::x);
        const int64_t rows = out_.width(), width = x.width();
        for (int64_t first = 0; first < rows && x.shape[0] > 0; first += tile_rows) {
            const int64_t count = std::min(tile_rows, rows - first);
            const Values tile = matrix_rows(op::MatMul::weight, first, count);
            for (int64_t t = 0; t < x.shape[0]; t++)
                for (int64_t row = 0; row < count; row++)
                    out_.values[t * rows + first + row] = dot(&x.values[t * width], &tile[row * width], width);
        }
        return {};
    }

    Status operator()(const op::Route& route) {
        using op::Route;
        const Tensor& logits = in(Route::x);
        const auto optional = [&](int slot) {
            return has(slot) ? std::span(in(slot).values) : std::span<const double>();
        };
        for (int64_t t = 0; t < logits.shape[0]; t++) {
            const auto listed =
                has(Route::table) ? optional(Route::table).subspan(in(Route::tokens).index(t) * route.used, route.used)
                                  : std::span<const double>();
            route_token(route,
                        {optional(Route::x).subspan(t * logits.width(), logits.width()), optional(Route::bias),
                         optional(Route::factors), listed},
                        &out_.values[t * route.used], &out(Route::weights).values[t * route.used]);
        }
        return {};
    }

    Status operator()(const op::ExpertMatMul&) {
        using op::ExpertMatMul;
        const Tensor &x = in(ExpertMatMul::x), &ids = in(ExpertMatMul::ids);
        const int64_t rows = out_.width(), width = x.width(), slots_per_row = x.shape.size() == 2 ? ids.width() : 1;
        std::vector<std::vector<int64_t>> slots(in(ExpertMatMul::weight).shape[0]);
        for (int64_t slot = 0; slot < std::ssize(ids.values); slot++) {
            if (ids.index(slot) == no_expert) continue;
            if (ids.index(slot) < 0 || ids.index(slot) >= std::ssize(slots))
                return fail("expert {} is out of range", ids.index(slot));
            slots[ids.index(slot)].push_back(slot);
        }
        for (int64_t row = 0; row < std::ssize(slots) * rows; row++) {
            if (slots[row / rows].empty()) continue;
            const Values weights = matrix_rows(ExpertMatMul::weight, row, 1);
            for (const int64_t slot : slots[row / rows])
                out_.values[slot * rows + row % rows] =
                    dot(&x.values[slot / slots_per_row * width], weights.data(), width) +
                    element_or(ExpertMatMul::bias, row, 0);
        }
        return {};
    }

    Status operator()(const op::WeightedSum&) {
        const Tensor &x = in(op::WeightedSum::x), &mix = in(op::WeightedSum::mix);
        if (has(op::WeightedSum::residual)) out_.values = in(op::WeightedSum::residual).values;
        for (int64_t at = 0, width = x.width(); at < std::ssize(x.values); at++)
            out_.values[at / width / mix.width() * width + at % width] += mix.values[at / width] * x.values[at];
        return {};
    }

    Status operator()(const op::Rope& rope) {
        const Tensor &positions = in(op::Rope::positions), &frequencies = in(op::Rope::frequencies);
        const int64_t pairs = frequencies.shape[0], axes = frequencies.width(), heads = out_.shape[1];
        out_.values = in(op::Rope::x).values;
        for (int64_t t = 0; t < out_.shape[0]; t++) {
            for (int64_t i = 0; i < pairs; i++) {
                float angle = 0;
                for (int64_t a = 0; a < axes; a++)
                    angle += static_cast<float>(positions.values[t * axes + a] * frequencies.values[i * axes + a]);
                const double cos = std::cos(double{angle}), sin = std::sin(double{angle});
                for (int64_t h = 0; h < heads; h++) {
                    double* head = &out_.values[(t * heads + h) * out_.width() + rope.offset];
                    double &u = head[rope.split_halves ? i : 2 * i],
                           &v = head[rope.split_halves ? i + pairs : 2 * i + 1];
                    const double turned = u * cos - v * sin;
                    v = (u * sin + v * cos) * rope.magnitude;
                    u = turned * rope.magnitude;
                }
            }
        }
        return {};
    }

    // By the matrix itself, not by butterflies.
    Status operator()(const op::Hadamard& hadamard) {
        const Tensor& x = in(op::Hadamard::x);
        const int64_t block = hadamard.block;
        Values matrix(block * block);
        for (uint32_t at = 0; at < matrix.size(); at++)
            matrix[at] = (std::popcount<uint32_t>(at / block & at % block) % 2 ? -1 : 1) / std::sqrt(block);
        for (int64_t at = 0; at < std::ssize(out_.values); at++) {
            const int64_t row = at / out_.width(), i = at % out_.width(), start = i - i % block;
            out_.values[at] =
                dot(&matrix[i % block * block], &x.values[row * x.width() + start], std::min(block, x.width() - start));
        }
        return {};
    }

    Status operator()(const op::CacheWrite&) {
        const Tensor &x = in(op::CacheWrite::x), &slots = in(op::CacheWrite::slots);
        out_.cache = in(op::CacheWrite::cache).cache;
        std::vector<float>& rows = out_.cache->written.emplace_back(x.values.begin(), x.values.end());
        std::vector<float> queries;
        if (node_.inputs[op::CacheWrite::queries]) {
            const Values& given = in(op::CacheWrite::queries).values;
            queries.assign(given.begin(), given.end());
        }
        round_heads(node_.outputs[0].type.format, x.width(), rows, queries);
        for (int64_t t = 0; t < x.shape[0]; t++) out_.cache->rows[slots.index(t)] = &rows[t * x.shape[1] * x.width()];
        return {};
    }

    Status operator()(const op::Attention& attention) {
        const Tensor& table = in(op::Attention::sequences);
        for (int64_t at = 0; at < std::ssize(table.values); at += table.width()) {
            const auto field = [&](int i) { return static_cast<int32_t>(table.values[at + i]); };
            SKIFF_TRY(attend(attention, {field(0), field(1), field(2), field(3)}));
        }
        return {};
    }

    Status operator()(const op::PrepareAttention&) { return fail("it is fused"); }

private:
    // By key; null before `first`.
    Result<std::vector<const float*>> cached_rows(int slot, const op::SequenceSpan& span, int64_t first) const {
        std::vector<const float*> rows(span.length);
        for (int64_t j = first; j < span.length; j++) {
            const int64_t page = in(op::Attention::page_table).index(span.first_entry + j / page_tokens);
            const auto found = in(slot).cache->rows.find(page * page_tokens + j % page_tokens);
            if (found == in(slot).cache->rows.end()) return fail("key {} was never written", j);
            rows[j] = found->second;
        }
        return rows;
    }

    double score(const op::Attention& attention, double product, int64_t t, int64_t h, int64_t p, int64_t j) const {
        double s = attention.scale * product;
        if (attention.soft_cap != 0) s = attention.soft_cap * std::tanh(s / attention.soft_cap);
        if (!has(op::Attention::bias)) return s - element_or(op::Attention::slopes, h, 0) * std::abs(p - j);
        const Tensor& bias = in(op::Attention::bias);
        const double term = bias.values[(t * bias.shape[1] + h % bias.shape[1]) * bias.width() + j];
        return term == hidden ? hidden : s + element_or(op::Attention::slopes, h, 1) * term;
    }

    Status attend(const op::Attention& attention, const op::SequenceSpan& span) {
        const Tensor& queries = in(op::Attention::queries);
        const int64_t heads = queries.shape[1], group = heads / in(op::Attention::keys).shape[1];
        const int64_t key_size = queries.width(), value_size = out_.width(), start = span.length - span.token_count;
        const auto first_visible = [&](int64_t p) {
            return attention.window ? std::max<int64_t>(0, p - attention.window + 1) : 0;
        };
        SKIFF_ASSIGN(const auto keys, cached_rows(op::Attention::keys, span, first_visible(start)));
        SKIFF_ASSIGN(const auto values, cached_rows(attention.value_slot(), span, first_visible(start)));
        Values scores(span.length);
        for (int64_t h = 0; h < heads; h++) {
            for (int64_t t = span.first_token; t < span.first_token + span.token_count; t++) {
                const int64_t p = start + t - span.first_token;
                const int64_t begin = first_visible(p), end = attention.causal ? p + 1 : span.length;
                const double* query = &queries.values[(t * heads + h) * key_size];
                const double sink = element_or(op::Attention::sinks, h, hidden);
                double highest = sink;
                for (int64_t j = begin; j < end; j++) {
                    scores[j] = score(attention, dot(query, keys[j] + h / group * key_size, key_size), t, h, p, j);
                    highest = std::max(highest, scores[j]);
                }
                if (highest == hidden) continue;
                double total = std::exp(sink - highest);
                for (int64_t j = begin; j < end; j++) total += scores[j] = std::exp(scores[j] - highest);
                double* result = &out_.values[(t * heads + h) * value_size];
                for (int64_t j = begin; j < end; j++) {
                    const double share = scores[j] / total;
                    const float* value = values[j] + h / group * in(attention.value_slot()).width();
                    for (int64_t i = 0; i < value_size; i++) result[i] += share * value[i];
                }
            }
        }
        return {};
    }

    Tensor& out_;
};

Tensor shaped(const TensorType& type, const Counts& counts) {
    Tensor tensor = {{real_rows(type, counts)}};
    for (int axis = 1; axis < type.rank(); axis++) tensor.shape.push_back(type.size(axis));
    return tensor;
}

int64_t elements(const Tensor& tensor) {
    return std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
}

Result<Tensor> input_tensor(const Value& input, const Source& source, const Launch& launch, Cache& cache) {
    Tensor tensor = shaped(input.type, launch.counts);
    if (source.kind == Source::cache) {
        tensor.cache = &cache;
        return tensor;
    }
    if (source.columns) tensor.shape.back() = source.columns;
    const auto fed = launch.feeds.find(input.id);
    const auto bytes = (fed == launch.feeds.end() ? source.bytes : fed->second).bytes;
    if (std::ssize(bytes) != stored_bytes(input.type.format, elements(tensor)))
        return fail("{} bytes do not fill {}", bytes.size(), to_string(input.type));
    if (source.use)
        tensor.stored = bytes.data();
    else
        tensor.values = widen(input.type.format, bytes.data(), elements(tensor));
    return tensor;
}

Result<Outputs> evaluate(const Problem& problem, const Launch& launch, std::vector<Cache>& caches) {
    const Graph& graph = problem.graph;
    std::vector<Tensor> tensors(graph.value_count());
    for (size_t i = 0; i < graph.inputs().size(); i++) {
        const Value& input = graph.inputs()[i].value;
        SKIFF_ASSIGN(tensors[input.id], input_tensor(input, problem.sources[i], launch, caches[i]));
    }
    for (const Node& node : graph.nodes()) {
        if (is_fused(node)) return fail("cannot evaluate a fused {}", op_name(node.op));
        for (const Value& output : node.outputs) {
            Tensor& out = tensors[output.id] = shaped(output.type, launch.counts);
            if (!writes_in_place(node)) out.values.resize(elements(out));
        }
        if (const Status done = std::visit(NodeEvaluator(node, tensors), node.op); !done)
            return done.error().within(op_name(node.op));
    }
    Outputs outputs;
    for (const Value& output : graph.outputs())
        outputs.emplace_back(tensors[output.id].values.begin(), tensors[output.id].values.end());
    return outputs;
}

}  // namespace

Values NodeTensors::matrix_rows(int slot, int64_t first, int64_t count) const {
    const Tensor& matrix = in(slot);
    const int64_t begin = first * matrix.width(), size = count * matrix.width();
    if (!matrix.stored) return {matrix.values.begin() + begin, matrix.values.begin() + begin + size};
    const Format format = node_.inputs[slot].type.format;
    return widen(format, matrix.stored + stored_bytes(format, begin), size);
}

Result<std::vector<Outputs>> evaluate(const Problem& problem) {
    SKIFF_TRY(problem.graph.status());
    std::vector<Cache> caches(problem.sources.size());
    for (size_t i = 0; i < caches.size(); i++) {
        const Source& source = problem.sources[i];
        const auto* rows = reinterpret_cast<const float*>(source.bytes.bytes.data());
        for (size_t row = 0; row < source.slots.size(); row++)
            caches[i].rows[source.slots[row]] = rows + row * (source.bytes.bytes.size() / 4 / source.slots.size());
    }
    std::vector<Outputs> results;
    for (const Launch& launch : problem.launches) {
        SKIFF_ASSIGN(Outputs outputs, evaluate(problem, launch, caches));
        results.push_back(std::move(outputs));
    }
    return results;
}

}  // namespace skiff::checks
