// Work on rows of floats.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace skiff::cpu {
namespace {

inline void normalize(const op::Norm& norm, const float* x, const float* weight, const float* bias, int64_t width,
                      float* y) {
    float mean = 0;
    if (norm.centered) {
        F32 sums = {};
        for (int64_t i = 0; i < width; i += lanes) sums += load_some(x + i, width - i);
        mean = sum_of_lanes(sums) / static_cast<float>(width);
    }
    F32 squares = {};
    int64_t done = 0;
    for (; done + lanes <= width; done += lanes) squares += (load(x + done) - mean) * (load(x + done) - mean);
    float total = sum_of_lanes(squares);
    for (; done < width; done++) total += (x[done] - mean) * (x[done] - mean);

    const float scale = 1 / std::sqrt(total / static_cast<float>(width) + norm.epsilon);
    for (int64_t i = 0; i < width; i += lanes) {
        F32 value = (load_some(x + i, width - i) - mean) * scale;
        if (weight) value *= load_some(weight + i, width - i);
        if (bias) value += load_some(bias + i, width - i);
        store_some(y + i, value, width - i);
    }
}

// The normal distribution function, within 2e-7 (Abramowitz and Stegun, 7.1.26).
SKIFF_INLINE F32 normal_below(F32 x) {
    const F32 t = 1.0f / (1.0f + 0.2316419f * larger(x, -x));
    F32 series = splat(0.5307027145f);
    for (const float coefficient : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f})
        series = multiply_add(series, t, splat(coefficient));
    const F32 tail = series * t * exp_unchecked(-0.5f * x * x);
    return x < 0.0f ? tail : 1.0f - tail;
}

SKIFF_INLINE F32 activate(const op::Activation& activation, F32 x) {
    using enum op::Activation::Kind;
    if (activation.kind == relu) return x < 0.0f ? F32{} : x;
    if (activation.kind == gelu_erf) return x * normal_below(x);
    if (activation.is_clamped()) x = x > activation.limit ? splat(activation.limit) : x;
    // The rest are x * sigmoid(z), because (1 + tanh(y)) / 2 = sigmoid(2y).
    const float slope = activation.kind == gelu_quick ? 1.702f : activation.kind == swiglu_oai ? activation.alpha : 1;
    return x * sigmoid(activation.kind == gelu ? 1.5957691216f * x * (1.0f + 0.044715f * x * x) : slope * x);
}

SKIFF_INLINE F32 clamp_up(const op::Activation& activation, F32 up) {
    const F32 limit = splat(activation.limit), clamped = up > limit ? limit : up < -limit ? -limit : up;
    return activation.kind == op::Activation::swiglu_oai ? clamped + 1.0f : clamped;
}

inline void finish(const Epilogue& work) {
    for (int64_t row = 0; row < work.rows; row++) {
        for (int64_t column = 0; column < work.columns; column += lanes) {
            const int64_t count = work.columns - column;
            const int64_t from = row * work.input_stride + column, to = row * work.output_stride + column;
            F32 value = load_some(work.x + from, count);
            if (work.bias) value += load_some(work.bias + column, count);
            if (work.activation) value = activate(*work.activation, value);
            if (work.up) {
                F32 up = load_some(work.up + from, count);
                if (work.up_bias) up += load_some(work.up_bias + column, count);
                value *= work.activation->is_clamped() ? clamp_up(*work.activation, up) : up;
            }
            if (work.residual) value += load_some(work.residual + to, count);
            store_some(work.output + to, value, count);
        }
    }
}

// The Walsh-Hadamard transform of the lanes of one vector.
template <int DISTANCE = 1>
SKIFF_INLINE F32 transform_lanes(F32 x) {
    if constexpr (DISTANCE == lanes) {
        return x;
    } else {
        const F32 signs = (lane_numbers() & DISTANCE) == 0 ? splat(1) : splat(-1);
        return transform_lanes<2 * DISTANCE>(multiply_add(x, signs, swap_lanes<DISTANCE>(x)));
    }
}

inline void rotate(const op::Hadamard& rotation, const float* x, int64_t width, float* y) {
    constexpr int max_block = 512;
    const int64_t count = rotation.block / lanes;
    const float scale = 1 / std::sqrt(static_cast<float>(rotation.block));
    F32 block[max_block / lanes];
    for (int64_t start = 0; start < width; start += rotation.block) {
        for (int64_t i = 0, at = start; i < count; i++, at += lanes)
            block[i] = at < width ? transform_lanes(load_some(x + at, width - at)) : F32{};
        for (int64_t distance = 1; distance < count; distance *= 2) {
            for (int64_t i = 0; i < count; i = (i + distance + 1) & ~distance) {
                const F32 a = block[i], b = block[i + distance];
                block[i] = a + b;
                block[i + distance] = a - b;
            }
        }
        for (int64_t i = 0, at = start; i < count && at < rotation.width; i++, at += lanes)
            store_some(y + at, block[i] * scale, rotation.width - at);
    }
}

}  // namespace
}  // namespace skiff::cpu
