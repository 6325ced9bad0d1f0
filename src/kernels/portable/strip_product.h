// MatMul, with all that fusion adds to it, on weights in strips.
#pragma once

#include "kernels/portable/kernels.h"
#include "kernels/portable/matrix.h"

namespace skiff::portable {

// One output of the node: its weight, or the two that an activation joins, and what follows their products.
class FusedProduct {
public:
    FusedProduct(Launch& launch, const Job& job, int output_index);

    int64_t rows() const { return rows_; }
    const std::vector<Matrix>& weights() const { return weights_; }
    const Output<F32>& output() const { return output_; }
    // An element of the output, from its product with each weight.
    F32 result(U32 token, U32 row, std::vector<F32> products) const;

private:
    const op::MatMul& op_;
    int64_t rows_;
    std::optional<Input<F32>> residual_;
    Output<F32> output_;
    std::vector<Matrix> weights_;
    std::vector<std::optional<Input<F32>>> biases_;
};

// The node's x. An RMS norm is one factor for a whole token, so it can wait until after the product.
class FusedInput {
public:
    FusedInput(Launch& launch, const Job& job);

    int64_t width() const { return x_.width(); }
    bool has_norm() const { return op_.norm.has_value(); }
    // A run, times the norm's weight, and its share of the token's sum of squares.
    std::pair<Run, F32> load(U32 token, U32 column) const;
    F32 norm_factor(F32 squares) const { return 1 / sqrt(squares / width() + op_.norm->epsilon); }

private:
    const op::MatMul& op_;
    Matrix x_;
    std::optional<Matrix> norm_weight_;
};

// In integers, with x rounded to 8 bits. It suits a few tokens, and any number on a device without matrix tiles.
PortableLaunch multiply_strips_in_integers(const Job& job, int output_index);

bool can_multiply_strips_on_tiles(const GpuTraits& gpu);
int64_t staged_token_bytes(const Job& job);  // the scratch that it needs
Launches multiply_strips_on_tiles(const Job& job);

}  // namespace skiff::portable
