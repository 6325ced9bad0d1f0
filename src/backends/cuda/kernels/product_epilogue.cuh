// What the matrix product kernels share: how blocks are dealt to weights, and what follows a product.
//
// From the host: Matrix0 to Matrix2, PRODUCTS, GATED, ACTIVATION with its LIMIT and ALPHA, BIASES (a bit for each
// weight) and RESIDUAL.
#pragma once

#include "weight_tiles.cuh"

// The operands of one output. A gated output has two weights, of one format and size.
constexpr int MATRICES = GATED ? 2 : 1;
struct Product {
    const char* weights[MATRICES];
    const float* biases[MATRICES];  // or null
    float* y;
};

#define PRODUCT_PARAMETERS                                                                                 \
    const char *weight0, const char *weight1, const char *weight2, const float *bias0, const float *bias1, \
        const float *bias2, float *y0, float *y1, float *y2
#define PRODUCT_ARGUMENTS weight0, weight1, weight2, bias0, bias1, bias2, y0, y1, y2

// Calls run(Matrix{}, product, block within the product) for the product that `block` works on.
template <int BLOCK_TILES, class Run>
DEVICE void with_product(int block, PRODUCT_PARAMETERS, Run run) {
    constexpr int END0 = ceil_div(Matrix0::TILES, BLOCK_TILES), END1 = END0 + ceil_div(Matrix1::TILES, BLOCK_TILES);
    if (!(BIASES & 1)) bias0 = nullptr;
    if (!(BIASES & 2)) bias1 = nullptr;
    if (!(BIASES & 4)) bias2 = nullptr;
    Product first = {{weight0}, {bias0}, y0};
    if (GATED) first.weights[MATRICES - 1] = weight1, first.biases[MATRICES - 1] = bias1;
    if (PRODUCTS == 1 || block < END0) return run(Matrix0{}, first, block);
    if constexpr (PRODUCTS > 1)
        if (PRODUCTS == 2 || block < END1) return run(Matrix1{}, Product{{weight1}, {bias1}, y1}, block - END0);
    if constexpr (PRODUCTS > 2) run(Matrix2{}, Product{{weight2}, {bias2}, y2}, block - END1);
}

// In the order of op::Activation::Kind.
enum { NO_ACTIVATION = -1, SILU, GELU, RELU, GELU_ERF, GELU_QUICK, SWIGLU_CLAMP, SWIGLU_OAI };

// `up` counts only when gated.
DEVICE float activate(float x, float up) {
    const auto times_sigmoid = [&](float z) { return __fdividef(x, 1 + fast_exp2(-LOG2_E * z)); };
    // Comparisons, unlike fminf(), let a NaN through.
    if (ACTIVATION == SWIGLU_CLAMP || ACTIVATION == SWIGLU_OAI) {
        x = x > LIMIT ? LIMIT : x;
        up = up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up;
    }
    if (ACTIVATION == SILU || ACTIVATION == SWIGLU_CLAMP) x = times_sigmoid(x);
    if (ACTIVATION == GELU) x = times_sigmoid(1.5957691216f * x * (1 + 0.044715f * x * x));
    if (ACTIVATION == RELU) x = x < 0 ? 0 : x;
    if (ACTIVATION == GELU_ERF) x *= normcdff(x);
    if (ACTIVATION == GELU_QUICK) x = times_sigmoid(1.702f * x);
    if (ACTIVATION == SWIGLU_OAI) x = times_sigmoid(ALPHA * x), up += 1;
    return GATED ? x * up : x;
}

// Takes one output row from its sums to its value.
template <class Matrix>
class RowFinisher {
public:
    DEVICE void load(const Product& product, int row, int expert = 0) {
        row = min(row, Matrix::ROWS - 1);
        UNROLL for (int m = 0; m < MATRICES; m++) {
            factors_[m] = __ldg(Matrix::row_factors(product.weights[m], expert) + row);
            biases_[m] = product.biases[m] ? __ldcg(product.biases[m] + expert * Matrix::ROWS + row) : 0;
        }
    }
    // `up` counts only when gated.
    DEVICE float operator()(float sum, float up, float token_factor) const {
        const auto scaled = [&](float value, int m) {
            return __fmaf_rn(value * token_factor, factors_[m], biases_[m]);
        };
        return activate(scaled(sum, 0), scaled(up, MATRICES - 1));
    }

private:
    float factors_[MATRICES], biases_[MATRICES];
};
