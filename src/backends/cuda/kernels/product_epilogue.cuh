// What the two matrix product kernels share: how blocks are dealt to weights, and what follows a product.
//
// From the host: Matrix0 to Matrix2, PRODUCTS, GATED, ACTIVATION, BIASES (a bit for each weight) and RESIDUAL.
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

enum { NO_ACTIVATION, SILU, GELU };

// Both activations are x * sigmoid(z).
DEVICE float activate(float x) {
    if (ACTIVATION == NO_ACTIVATION) return x;
    const float z = ACTIVATION == SILU ? x : 1.5957691216f * x * (1 + 0.044715f * x * x);
    return __fdividef(x, 1 + fast_exp2(-LOG2_E * z));
}

// Takes one output row from its sums to its value.
template <class Matrix>
class RowFinisher {
public:
    DEVICE void load(const Product& product, int row) {
        row = min(row, Matrix::ROWS - 1);
        UNROLL for (int m = 0; m < MATRICES; m++) {
            factors_[m] = __ldg(Matrix::row_factors(product.weights[m]) + row);
            biases_[m] = product.biases[m] ? __ldcg(product.biases[m] + row) : 0;
        }
    }
    // `up` counts only when gated.
    DEVICE float operator()(float sum, float up, float token_factor) const {
        const float value = activate(sum * token_factor * factors_[0] + biases_[0]);
        return GATED ? value * (up * token_factor * factors_[MATRICES - 1] + biases_[MATRICES - 1]) : value;
    }

private:
    float factors_[MATRICES], biases_[MATRICES];
};
