// What the product kernels need to know of a MatMul, an ExpertMatMul or a HeadMatMul on tiled weights.
#pragma once

#include "backends/cuda/layouts.h"

namespace skiff::cuda {

constexpr int64_t column_step = 2 * slab_columns;  // whole units of every format

struct Product {
    // Absent if the kernels lack something that the node asks for.
    static std::optional<Product> describe(const Node& node, const Bounds& bounds);

    Dim token_axis = 0;
    int64_t tokens = 0;  // the bound
    std::vector<WeightTiles> matrices;
    std::optional<op::Norm> norm;
    std::optional<op::Activation> activation;
    int outputs = 1;

    // Experts, and heads, which are experts that each slot always chooses.
    int64_t experts = 0, slots = 1, rows_per_token = 1;

    // Absent operands stay 0.
    Parameter x = number(0), norm_weight = number(0), residual = number(0), ids = number(0), mix = number(0);
    std::vector<Parameter> weights, biases;

    bool gated() const { return activation && matrices.size() == 2; }
    int matrices_per_output() const { return gated() ? 2 : 1; }
    int64_t columns() const { return matrices[0].columns; }
    int64_t unit_bytes() const;   // the largest
    int64_t table_bytes() const;  // of all codebooks
    int64_t blocks(int64_t block_tiles) const;

    Source input_source() const;  // the constants that concern x
    Source source() const;        // those, and what product_epilogue.cuh asks for
    void add_operands(Launch& launch) const;
};

inline bool is_present(const Parameter& parameter) { return std::holds_alternative<Argument>(parameter); }

// In how many parts the columns are summed when that must not depend on the tokens: as suits a batch of generation.
int64_t parts_for_any_batch(const Product& product, const Target& target);

// Each is absent when the product does not suit it.
std::optional<Kernel> select_matvec(const Product& product, const Target& target);
std::optional<Kernel> select_expert_matvec(const Product& product, const Target& target);
std::optional<Kernel> select_matvec_in_order(const Product& product, const Target& target);
std::optional<Kernel> select_gemm(const Product& product, const Target& target);

}  // namespace skiff::cuda
