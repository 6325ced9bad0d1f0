// The recurrent ops, token by token. With the state in the nearest cache that takes fewer operations than chunks do.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace skiff::cpu {
namespace {

SKIFF_INLINE F32 load_or_zeros(const float* base, int64_t offset, int64_t count) {
    return base ? load_some(base + offset, count) : F32{};
}

// With TAPS of 0 the work says how many there are. A constant keeps the window in registers.
template <int TAPS>
void convolve_with(const Convolution& work) {
    const int64_t taps = TAPS ? TAPS : work.taps;
    F32 weights[op::CausalConv::max_taps], window[op::CausalConv::max_taps];
    for (int64_t first = 0; first < work.channels; first += lanes) {
        const int64_t count = std::min<int64_t>(lanes, work.channels - first);
        for (int64_t j = 0; j < taps; j++) {
            float column[lanes] = {};
            for (int64_t lane = 0; lane < count; lane++) column[lane] = work.weight[(first + lane) * taps + j];
            weights[j] = load(column);
            if (j > 0) window[j] = load_or_zeros(work.run.state, (j - 1) * work.stride + first, count);
        }
        const F32 bias = load_or_zeros(work.bias, first, count);
        for (int64_t t = 0; t < work.run.tokens; t++) {
            for (int64_t j = 1; j < taps; j++) window[j - 1] = window[j];
            window[taps - 1] = load_some(work.x + t * work.stride + first, count);
            F32 sum = bias;
            for (int64_t j = 0; j < taps; j++) sum = multiply_add(weights[j], window[j], sum);
            store_some(work.output + t * work.output_stride + first, work.silu ? sum * sigmoid(sum) : sum, count);
            if (float* state = work.run.updated[t])
                for (int64_t j = 1; j < taps; j++) store_some(state + (j - 1) * work.stride + first, window[j], count);
        }
    }
}

inline void convolve(const Convolution& work) { work.taps == 4 ? convolve_with<4>(work) : convolve_with<0>(work); }

// log(1 + y) is 2 atanh(y / (2 + y)), whose series is short for y up to 1.
SKIFF_INLINE F32 softplus(F32 x) {
    const F32 y = exp_unchecked(x < 0.0f ? x : -x), ratio = y / (2.0f + y), square = ratio * ratio;
    F32 series = splat(2.0f / 13);
    for (const float coefficient : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f})
        series = multiply_add(series, square, splat(coefficient));
    return multiply_add(series, ratio, larger(x, F32{}));
}

// What one token does to one head. The vectors are padded with zeros to whole lanes.
struct TokenUpdate {
    float *query, *key, *decays;
    float strength;
};

inline void prepare_vector(const Scan& work, const float* source, float scale, float* vector) {
    const int64_t size = work.sizes.key_size;
    if (work.op.norm_epsilon) {
        F32 squares = {};
        for (int64_t c = 0; c < size; c += lanes) {
            const F32 part = load_some(source + c, size - c);
            squares = multiply_add(part, part, squares);
        }
        scale /= std::sqrt(sum_of_lanes(squares) + *work.op.norm_epsilon);
    }
    for (int64_t c = 0; c < size; c += lanes) store(vector + c, load_some(source + c, size - c) * scale);
}

inline void prepare_gates(const Scan& work, int64_t token, int64_t head, TokenUpdate& update) {
    const ScanSizes& sizes = work.sizes;
    const float *gates = work.gates + (token * sizes.heads + head) * sizes.gates,
                *rates = work.rates + head * sizes.rates;
    F32 steps = {}, decays = {};
    for (int64_t c = 0; c < sizes.key_size; c += lanes) {
        const int64_t count = sizes.key_size - c;
        if (c == 0 || sizes.decays_by_column()) {
            steps = sizes.steps > 1 ? load_some(gates + c, count) : splat(*gates);
            if (work.step_bias) steps = softplus(steps + work.step_bias[head]);
            decays = exp_unchecked(steps * (sizes.rates > 1 ? load_some(rates + c, count) : splat(*rates)));
        }
        store(update.decays + c, decays);
    }
    update.strength = work.op.delta_rule ? gates[sizes.steps] : steps[0];
    if (work.op.delta_rule && work.step_bias) update.strength = sigmoid(splat(update.strength))[0];
}

// A few rows of a head's matrix, as one token takes them from one place to another, or the same.
template <int ROWS>
struct MatrixRows {
    const float* from;
    float* to;
    int64_t width;
    F32 sums[ROWS] = {}, added[ROWS];

    SKIFF_INLINE void recall(const TokenUpdate& update, int64_t c, int64_t count) {
        const F32 key = load(update.key + c) * load(update.decays + c);
        SKIFF_UNROLL
        for (int r = 0; r < ROWS; r++) sums[r] = multiply_add(load_some(from + r * width + c, count), key, sums[r]);
    }

    SKIFF_INLINE void write(const TokenUpdate& update, int64_t c, int64_t count) {
        const F32 query = load(update.query + c), key = load(update.key + c), decays = load(update.decays + c);
        SKIFF_UNROLL
        for (int r = 0; r < ROWS; r++) {
            const F32 state = multiply_add(load_some(from + r * width + c, count), decays, added[r] * key);
            store_some(to + r * width + c, state, count);
            sums[r] = multiply_add(state, query, sums[r]);
        }
    }

    SKIFF_INLINE void advance(bool delta_rule, TokenUpdate update, const float* values, float skip, float* output) {
        const int64_t whole = width - width % lanes;
        if (delta_rule) {
            for (int64_t c = 0; c < whole; c += lanes) recall(update, c, lanes);
            if (whole < width) recall(update, whole, width - whole);
        }
        SKIFF_UNROLL
        for (int r = 0; r < ROWS; r++) {
            added[r] = splat(update.strength * (delta_rule ? values[r] - sum_of_lanes(sums[r]) : values[r]));
            sums[r] = F32{};
        }
        for (int64_t c = 0; c < whole; c += lanes) write(update, c, lanes);
        if (whole < width) write(update, whole, width - whole);
        SKIFF_UNROLL
        for (int r = 0; r < ROWS; r++) output[r] = sum_of_lanes(sums[r]) + skip * values[r];
    }
};

inline const float* state_before(const Scan& work, int64_t token) {
    return token == 0 ? work.run.state : work.run.updated[token - 1];
}

// A slice of rows goes through all the tokens while it stays in the cache.
inline void scan_head(const Scan& work, int64_t head, const TokenUpdate* updates) {
    constexpr int64_t slice_rows = 32, block_rows = 4;
    const int64_t rows = work.sizes.value_size, width = work.sizes.key_size;
    const float skip = work.skip ? work.skip[head] : 0;
    for (int64_t first = 0; first < rows; first += slice_rows) {
        const int64_t end = std::min(rows, first + slice_rows);
        for (int64_t t = 0; t < work.run.tokens; t++) {
            const float* from = state_before(work, t) + head * rows * width;
            float* to = work.run.updated[t] + head * rows * width;
            const int64_t at = (t * work.sizes.heads + head) * rows;
            int64_t row = first;
            for (; row + block_rows <= end; row += block_rows)
                MatrixRows<block_rows>{from + row * width, to + row * width, width}.advance(
                    work.op.delta_rule, updates[t], work.values + at + row, skip, work.output + at + row);
            for (; row < end; row++)
                MatrixRows<1>{from + row * width, to + row * width, width}.advance(
                    work.op.delta_rule, updates[t], work.values + at + row, skip, work.output + at + row);
        }
    }
}

// Mamba 1 has thousands of heads of one short row each, so their steps are worked out a vector at a time.
inline void scan_single_rows(const Scan& work, int64_t token, const TokenUpdate& update) {
    const int64_t width = work.sizes.key_size, at = token * work.sizes.heads;
    const float* from = state_before(work, token);
    float* to = work.run.updated[token];
    for (int64_t first = 0; first < work.heads; first += lanes) {
        const int64_t count = std::min<int64_t>(lanes, work.heads - first);
        const F32 values = load_some(work.values + at + first, count),
                  gates = load_some(work.gates + at + first, count);
        float steps[lanes], results[lanes] = {};
        store(steps, work.step_bias ? softplus(gates + load_some(work.step_bias + first, count)) : gates);
        for (int64_t i = 0, row = first * width; i < count; i++, row += width) {
            const float added = steps[i] * work.values[at + first + i];
            F32 sum = {};
            for (int64_t c = 0; c < width; c += lanes) {
                const F32 decays = exp_unchecked(steps[i] * load_some(work.rates + row + c, width - c));
                const F32 state =
                    multiply_add(load_some(from + row + c, width - c), decays, added * load(update.key + c));
                store_some(to + row + c, state, width - c);
                sum = multiply_add(state, load(update.query + c), sum);
            }
            results[i] = sum_of_lanes(sum);
        }
        store_some(work.output + at + first, load(results) + load_or_zeros(work.skip, first, count) * values, count);
    }
}

inline void scan(const Scan& work) {
    const ScanSizes& sizes = work.sizes;
    const int64_t padded = round_up(sizes.key_size, lanes);
    TokenUpdate updates[Scan::max_tokens];
    for (int64_t t = 0; t < work.run.tokens; t++) {
        float* vectors = work.scratch + 3 * t * padded;
        updates[t] = {vectors, vectors + padded, vectors + 2 * padded};
        prepare_vector(work, work.queries + t * sizes.groups * sizes.key_size, work.op.scale, updates[t].query);
        prepare_vector(work, work.keys + t * sizes.groups * sizes.key_size, 1, updates[t].key);
    }
    if (sizes.value_size == 1 && sizes.rates > 1 && !work.op.delta_rule) {
        for (int64_t t = 0; t < work.run.tokens; t++) scan_single_rows(work, t, updates[t]);
        return;
    }
    for (int64_t head = 0; head < work.heads; head++) {
        for (int64_t t = 0; t < work.run.tokens; t++) prepare_gates(work, t, head, updates[t]);
        scan_head(work, head, updates);
    }
}

}  // namespace
}  // namespace skiff::cpu
