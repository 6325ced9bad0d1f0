// Rows of a tiled matrix as f32, for embeddings that are also the output weights. One block for each row.
//
// From the host: Matrix, COLUMNS, THREADS and token_count().
#include "weight_tiles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gather(const int* counts, const char* table, const int* indices, float* y) {
    using Tiles = Matrix::Format;
    let_next_kernel_start();
    Tiles::prepare();
    wait_for_inputs();
    if (blockIdx.x >= token_count(counts)) return;
    const int index = __ldcg(indices + blockIdx.x), row = index % TILE_ROWS, t = threadIdx.x % 4;
    const float factor = Matrix::row_factors(table)[index];
    for (int unit = threadIdx.x / 4; unit < Matrix::UNITS; unit += THREADS / 4) {
        UNROLL for (int part = 0; part < Tiles::SLABS; part++) {
            Tiles::Slab slab;
            slab.load(Matrix::unit(table, index / TILE_ROWS, unit), part, row / 2 * 4 + t);
            UNROLL for (int step = 0; step < SLAB_STEPS; step++) {
                const int column = unit * Tiles::COLUMNS + part * SLAB_COLUMNS + 32 * t + 4 * step;
                const float4 v = row % 2 ? slab.exact(step, 1) : slab.exact(step, 0);
                if (column < COLUMNS)
                    *reinterpret_cast<float4*>(y + u64(blockIdx.x) * COLUMNS + column) = {v.x * factor, v.y * factor,
                                                                                          v.z * factor, v.w * factor};
            }
        }
    }
}
