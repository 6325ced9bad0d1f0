// Cooperative matrices of tile_size x tile_size. Each belongs to a whole subgroup, which must reach every call
// together and with equal arguments. Positions and strides count words, and are multiples of four.
#pragma once

#include "kernels/language.h"

namespace skiff::kl {

// Rows of packed f16 in workgroup memory. Without Target::matrix_tiles, they must not change until its last use.
class FactorTile {
public:
    enum Side { left, right };
    FactorTile(Side side, const Shared<U32>& source, U32 position, int stride);

private:
    friend class SumTile;
    Side side_;
    Shared<U32> source_;
    U32 position_;
    int stride_;
    int memory_ = -1;
};

// f32 accumulators, zero at first.
class SumTile {
public:
    SumTile();
    // sum[i][j] += the dot product of left's row i and right's row j
    void multiply_add(const FactorTile& left, const FactorTile& right) const;
    // Multiplies row i by factors[position + i].
    void scale_rows(const Shared<F32>& factors, U32 position) const;
    // Memory of U32 gets the bits.
    template <class S>
    void store(const Shared<S>& destination, U32 position, int stride) const;

private:
    int memory_ = -1;
    std::optional<Array<F32>> plain_;  // this invocation's share, on a target without matrix tiles
};

}  // namespace skiff::kl
