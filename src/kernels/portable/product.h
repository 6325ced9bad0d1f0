// The inner parts of every kind of matrix product. Its x and its weight lie in MatMul's slots, and are seen as rows of
// their last axis; the caller says which rows meet.
#pragma once

#include "kernels/portable/matrix.h"
#include "kernels/tile.h"

namespace skiff::portable {

// The invocations that share a row, each taking every so-manyth run.
int team_size_for(int64_t width);

// By a team: for each of x's rows in turn, its products with the weight's. Quantized weights meet x in integers,
// except in the reference kernels. The whole workgroup must call.
std::vector<F32> team_products(const Job& job, int team_size, const Matrix& x, const std::vector<Index>& x_rows,
                               const Matrix& weight, const std::vector<Index>& weight_rows);

// For tiles, each row of both factors gets a unit. The units fill the start of the scratch.
int64_t unit_bytes(const Job& job);
PortableLaunch find_units(const Job& job, int slot);

// A workgroup of 2 x 2 subgroups, with 2 x 2 tiles each, computes a square of the result.
class SquareProduct {
public:
    static constexpr int size = 4 * tile_size, subgroups = 4;
    // From a row or a column of the square to a row of its factor. Past the factor's end, any of its rows will do.
    using RowOf = std::function<Index(U32)>;
    // From a row of the square and a column to the values there, for a factor that is not stored as a matrix.
    using RunOf = std::function<Run(U32, U32)>;

    // Without subgroups, four invocations would do all of it.
    static bool suits(const GpuTraits& gpu) { return gpu.subgroup_size > 1 && !gpu.deterministic; }

    SquareProduct(Launch& launch, const Job& job);
    // Calls emit(row of x, row of the weight, product), with both rows counted within the square.
    void compute(const RowOf& x_row, const RowOf& weight_row, const std::function<void(U32, U32, F32)>& emit,
                 const RunOf& x_run = {}) const;

private:
    // One factor's rows, passing through workgroup memory as f16. A second part holds what rounding the first left.
    struct Factor {
        Factor(Launch& launch, const Job& job, int slot, int part_count);
        void stage(const RowOf& row_of, U32 first_column, const RunOf& run_of = {}) const;
        std::array<FactorTile, 2> tiles(FactorTile::Side side, int part, U32 row, int column) const;

        Matrix matrix;
        Input<F32> units;
        int parts;
        Shared<U32> words;
    };

    Factor x_, weight_;
    Shared<F32> finished_;
};

}  // namespace skiff::portable
