#include "backends/cpu/reference.h"

#include <cmath>

#include "backends/cpu/call.h"
#include "backends/cpu/elementwise.h"
#include "backends/cpu/planes.h"
#include "backends/cpu/route.h"
#include "formats/cache_rounding.h"

namespace skiff::cpu {
namespace {

// Of `a` with each of the rows that follow one another in `b`. Each has eight running sums, which round less than one.
template <int ROWS>
std::array<float, ROWS> dots(const float* a, const float* b, int64_t count) {
    using Four [[gnu::vector_size(16)]] = float;
    const auto four_at = [](const float* place) {
        return load_unaligned<Four>(std::as_bytes(std::span(place, 4)).data());
    };
    Four low[ROWS] = {}, high[ROWS] = {};
    const int64_t whole = count / 8 * 8;
    for (int64_t i = 0; i < whole; i += 8) {
#pragma GCC unroll 4
        for (int row = 0; row < ROWS; row++) {
            low[row] += four_at(a + i) * four_at(b + row * count + i);
            high[row] += four_at(a + i + 4) * four_at(b + row * count + i + 4);
        }
    }
    std::array<float, ROWS> totals = {};
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; row++) {
        for (int64_t i = whole; i < count; i++) totals[row] += a[i] * b[row * count + i];
        for (const Four sums : {low[row], high[row]})
            for (int lane = 0; lane < 4; lane++) totals[row] += sums[lane];
    }
    return totals;
}

float dot(const float* a, const float* b, int64_t count) { return dots<1>(a, b, count)[0]; }

void decode_row(const Call& call, int slot, int64_t row, float* values) {
    const TensorType& type = call.input_type(slot);
    decode(type.format, call.input<std::byte>(slot) + row * stored_bytes(type.format, type.width()),
           std::span(values, type.width()));
}

// The row of a cache [pages, heads, page_tokens, width] that holds a token.
int64_t cache_row(const TensorType& cache, int64_t page, int64_t head, int64_t token) {
    return (page * cache.size(1) + head) * page_tokens + token % page_tokens;
}

void copy(const Call& call) {
    const auto& copy = call.op<op::Copy>();
    const auto [width, step] = copy.axes.back();
    const int64_t inner = call.input_type(op::Copy::x).inner_elements();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        float* y = call.output() + row * width;
        const float* x = call.input(op::Copy::x) + copy.offset;
        for (auto axis = copy.axes.rbegin() + 1; axis != copy.axes.rend(); row /= axis->size, ++axis)
            x += row % axis->size * axis->stride;
        x += row * inner;
        if (step == 1)
            std::copy_n(x, width, y);
        else
            for (int64_t i = 0; i < width; i++) y[i] = x[i * step];
    });
}

void concat(const Call& call) {
    const auto& concat = call.op<op::Concat>();
    const TensorType& type = call.output_type();
    const int64_t run = concat.run_of(type);
    call.for_rows(call.rows(type) * type.width() / run, run, [&](int64_t index, int) {
        float* y = call.output() + index * run;
        for (int slot = 0; y < call.output() + (index + 1) * run; slot++) {
            const int64_t count = concat.run_of(call.input_type(slot));
            y = std::copy_n(call.input(slot) + index * count, count, y);
        }
    });
}

void sum(const Call& call) {
    const int64_t width = call.input_type(op::Sum::x).width();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        const float* x = call.input(op::Sum::x) + row * width;
        double total = 0;
        for (int64_t i = 0; i < width; i++) total += x[i];
        call.output()[row] = static_cast<float>(total);
    });
}

void gather(const Call& call) {
    const int64_t width = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        decode_row(call, op::Gather::table, call.input<int32_t>(op::Gather::indices)[row], call.output() + row * width);
    });
}

// Taken together, so that a long prompt is read a quarter as often.
constexpr int matmul_rows = 4;

void matmul(const Call& call) {
    const int64_t tokens = call.rows(call.output_type()), rows = call.output_type().width();
    const int64_t width = call.input_type(op::MatMul::x).width();
    const float* x = call.input(op::MatMul::x);
    call.for_rows(tokens > 0 ? ceil_div(rows, matmul_rows) : 0, matmul_rows * width, [&](int64_t run, int thread) {
        const int64_t first = run * matmul_rows, count = std::min<int64_t>(matmul_rows, rows - first);
        float* weights = call.scratch<float>() + thread * matmul_rows * width;
        for (int64_t i = 0; i < matmul_rows; i++)
            decode_row(call, op::MatMul::weight, first + std::min(i, count - 1), weights + i * width);
        for (int64_t token = 0; token < tokens; token++)
            std::copy_n(dots<matmul_rows>(x + token * width, weights, width).begin(), count,
                        call.output() + token * rows + first);
    });
}

void head_matmul(const Call& call) {
    const TensorType& weight = call.input_type(op::HeadMatMul::weight);
    const int64_t tokens = call.size(call.output_type().shape[0]);
    const int64_t heads = weight.size(0), rows = weight.size(1), width = weight.width();
    call.for_rows(tokens > 0 ? heads * rows : 0, width, [&](int64_t row, int thread) {
        float* weights = call.scratch<float>() + thread * width;
        decode_row(call, op::HeadMatMul::weight, row, weights);
        for (int64_t token = 0; token < tokens; token++)
            call.output()[token * heads * rows + row] =
                dot(call.input(op::HeadMatMul::x) + (token * heads + row / rows) * width, weights, width);
    });
}

void expert_matmul(const Call& call) {
    using op::ExpertMatMul;
    const TensorType& x = call.input_type(ExpertMatMul::x);
    const int64_t rows = call.output_type().width(), width = x.width();
    const int64_t slots_per_row = x.rank() == 2 ? call.output_type().size(1) : 1;
    const float* bias = call.input(ExpertMatMul::bias);
    call.for_rows(call.rows(call.output_type()) * rows, width, [&](int64_t at, int thread) {
        const int64_t slot = at / rows, expert = call.input<int32_t>(ExpertMatMul::ids)[slot];
        call.output()[at] = 0;
        if (expert == no_expert) return;
        const int64_t row = expert * rows + at % rows;
        float* weights = call.scratch<float>() + thread * width;
        decode_row(call, ExpertMatMul::weight, row, weights);
        call.output()[at] =
            dot(call.input(ExpertMatMul::x) + slot / slots_per_row * width, weights, width) + (bias ? bias[row] : 0);
    });
}

void rope(const Call& call) {
    const auto& rope = call.op<op::Rope>();
    const TensorType &type = call.output_type(), &table = call.input_type(op::Rope::frequencies);
    const int64_t pairs = table.size(0), axes = table.width(), token_width = type.inner_elements();
    call.for_rows(call.size(type.shape[0]), token_width, [&](int64_t token, int) {
        float* y = call.output() + token * token_width;
        std::copy_n(call.input(op::Rope::x) + token * token_width, token_width, y);
        for (int64_t pair = 0; pair < pairs; pair++) {
            float angle = 0;
            for (int64_t axis = 0; axis < axes; axis++)
                angle += static_cast<float>(call.input<int32_t>(op::Rope::positions)[token * axes + axis]) *
                         call.input(op::Rope::frequencies)[pair * axes + axis];
            const float cosine = std::cos(angle) * rope.magnitude, sine = std::sin(angle) * rope.magnitude;
            const int64_t first = rope.offset + (rope.split_halves ? pair : 2 * pair);
            const int64_t second = first + (rope.split_halves ? pairs : 1);
            for (float* head = y; head < y + token_width; head += type.width()) {
                const float u = head[first], v = head[second];
                head[first] = u * cosine - v * sine;
                head[second] = u * sine + v * cosine;
            }
        }
    });
}

void hadamard(const Call& call) {
    const int64_t block = call.op<op::Hadamard>().block, width = call.output_type().width();
    const int64_t input_width = call.input_type(op::Hadamard::x).width();
    const float scale = 1 / std::sqrt(static_cast<float>(block));
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int thread) {
        float* values = call.scratch<float>() + thread * block;
        for (int64_t start = 0; start < width; start += block) {
            std::fill_n(values, block, 0.0f);
            std::copy_n(call.input(op::Hadamard::x) + row * input_width + start, std::min(block, input_width - start),
                        values);
            for (int64_t distance = 1; distance < block; distance *= 2) {
                for (int64_t i = 0; i < block; i++) {
                    if (i & distance) continue;
                    const float a = values[i], b = values[i + distance];
                    values[i] = a + b;
                    values[i + distance] = a - b;
                }
            }
            float* y = call.output() + row * width + start;
            for (int64_t i = 0; i < std::min(block, width - start); i++) y[i] = values[i] * scale;
        }
    });
}

void cache_write(const Call& call) {
    const TensorType& cache = call.output_type();
    const int64_t heads = cache.size(1), width = cache.width();
    call.for_rows(call.rows(call.input_type(op::CacheWrite::x)), width, [&](int64_t row, int) {
        const int64_t slot = call.input<int32_t>(op::CacheWrite::slots)[row / heads];
        if (slot < 0) return;
        const int64_t place = cache_row(cache, slot / page_tokens, row % heads, slot);
        encode_head(cache.format, std::span(call.input(op::CacheWrite::x) + row * width, width),
                    guiding_queries(call, row), call.output<std::byte>() + place * stored_bytes(cache.format, width));
    });
}

// One query's softmax over the keys so far.
struct RunningSum {
    float maximum = -INFINITY, total = 0;
    float sums[max_head_size] = {};

    void add(float score, const float* value, int64_t width) {
        const float kept = score > maximum ? std::exp(maximum - score) : 1;
        maximum = std::max(maximum, score);
        const float weight = std::exp(score - maximum);
        total = total * kept + weight;
        for (int64_t i = 0; i < width; i++) sums[i] = sums[i] * kept + weight * value[i];
    }
};

// The heads of a group go together, so that a key is decoded once.
void attend(const Call& call, const op::SequenceSpan& sequence, int64_t token, int64_t key_head) {
    using op::Attention;
    const auto& options = call.op<Attention>();
    const TensorType& keys = call.input_type(Attention::keys);
    const int64_t heads = call.output_type().size(1), width = call.output_type().width(), key_size = keys.width();
    const int64_t group = heads / keys.size(1), first_head = key_head * group;
    const int64_t position = sequence.length - sequence.token_count + token - sequence.first_token;
    const float *queries = call.input(Attention::queries), *biases = call.input(Attention::bias);
    const float *slopes = call.input(Attention::slopes), *sinks = call.input(Attention::sinks);
    const auto bias_of = [&](int64_t head, int64_t key) {
        const TensorType& type = call.input_type(Attention::bias);
        return biases[(token * type.size(1) + head % type.size(1)) * type.width() + key];
    };

    std::vector<RunningSum> running(group);
    for (int64_t i = 0; sinks && i < group; i++)
        running[i] = {sinks[first_head + i], sinks[first_head + i] == -INFINITY ? 0.0f : 1.0f};
    float stored_key[max_head_size], stored_value[max_head_size];
    const int64_t begin = options.window > 0 ? std::max<int64_t>(0, position - options.window + 1) : 0;
    for (int64_t key = begin; key < (options.causal ? position + 1 : sequence.length); key++) {
        const int64_t page = call.input<int32_t>(Attention::page_table)[sequence.first_entry + key / page_tokens];
        decode_row(call, Attention::keys, cache_row(keys, page, key_head, key), stored_key);
        decode_row(call, options.value_slot(), cache_row(keys, page, key_head, key), stored_value);
        for (int64_t head = first_head; head < first_head + group; head++) {
            if (biases && bias_of(head, key) == -INFINITY) continue;
            float score = options.scale * dot(queries + (token * heads + head) * key_size, stored_key, key_size);
            if (options.soft_cap != 0) score = options.soft_cap * std::tanh(score / options.soft_cap);
            if (biases)
                score += (slopes ? slopes[head] : 1) * bias_of(head, key);
            else if (slopes)
                score -= slopes[head] * static_cast<float>(std::abs(position - key));
            if (score != -INFINITY) running[head - first_head].add(score, stored_value, width);
        }
    }
    float* y = call.output() + (token * heads + first_head) * width;
    for (const RunningSum& done : running)
        for (int64_t i = 0; i < width; i++) *y++ = done.total == 0 ? 0 : done.sums[i] / done.total;
}

void attention(const Call& call) {
    const int64_t heads = call.input_type(op::Attention::keys).size(1);
    for (int64_t index = 0; index < call.rows(call.input_type(op::Attention::sequences)); index++) {
        const op::SequenceSpan& sequence = call.input<op::SequenceSpan>(op::Attention::sequences)[index];
        call.pool().for_each(sequence.token_count * heads, [&](int64_t item, int) {
            attend(call, sequence, sequence.first_token + item / heads, item % heads);
        });
    }
}

}  // namespace

std::optional<Kernel> reference_kernel(const Node& node, int threads) {
    const auto is_plain = [](const Value& input) { return input.type.layout == Layout::plain; };
    if (is_fused(node) || !std::ranges::all_of(node.inputs, is_plain)) return std::nullopt;
    const auto kernel = [&](const Task& task, int64_t floats_per_thread = 0) {
        return make_kernel("reference_" + std::string(op_name(node.op)), task,
                           threads * floats_per_thread * sizeof(float));
    };
    if (node.as<op::Elementwise>()) return elementwise_kernel(node, threads);
    if (node.as<op::Copy>()) return kernel(copy);
    if (node.as<op::Concat>()) return kernel(concat);
    if (node.as<op::HeadMatMul>()) return kernel(head_matmul, node.inputs[op::HeadMatMul::x].type.width());
    if (node.as<op::Shortlist>()) return shortlist_kernel();
    if (node.as<op::Sum>()) return kernel(sum);
    if (node.as<op::Gather>()) return kernel(gather);
    if (node.as<op::MatMul>()) return kernel(matmul, matmul_rows * node.inputs[op::MatMul::x].type.width());
    if (node.as<op::Route>()) return make_kernel("route", route);
    if (node.as<op::ExpertMatMul>()) return kernel(expert_matmul, node.inputs[op::ExpertMatMul::x].type.width());
    if (node.as<op::Rope>()) return kernel(rope);
    if (const auto* rotation = node.as<op::Hadamard>()) return kernel(hadamard, rotation->block);
    if (node.as<op::CacheWrite>()) return kernel(cache_write);
    if (node.as<op::Attention>()) return kernel(attention);
    return array_kernel(node);
}

}  // namespace skiff::cpu
