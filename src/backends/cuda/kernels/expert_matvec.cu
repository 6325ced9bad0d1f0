// The products of a few tokens with their experts, each slot reading its expert's weights by itself.
//
// A block takes TILES tiles of one slot's product. With MIXED it takes them for all of a token's slots, as if their
// columns lay side by side, and so gives their weighted sum. Units are dealt to the warps as in matvec.cu.
//
// From the host, beyond what the includes ask for: EXPERTS, SLOTS, ROWS_PER_TOKEN, MIXED, NORM, EPSILON, TILES, WARPS,
// STAGES and token_count().
#include "async_copy.cuh"
#include "matvec_unit.cuh"
#include "product_epilogue.cuh"
#include "token_runs.cuh"

using Matrix = Matrix0;
using Tiles = Matrix::Format;
constexpr int THREADS = 32 * WARPS, BLOCK_TILES = MATRICES * TILES, BLOCK_SLOTS = MIXED ? SLOTS : 1;

struct Shared {
    char rings[WARPS][STAGES][Tiles::BYTES];
    UnitOperands activations[WARPS];
    float sums[WARPS][BLOCK_TILES][TILE_ROWS];
    float squares[WARPS];
    Barrier filled[WARPS][STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");
static_assert(BLOCK_SLOTS <= 32 && TILES * TILE_ROWS <= THREADS, "a lane has a slot, and a thread a row");

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    expert_matvec(const int* counts, const float* x, const float* norm_weight, const int* ids, const float* mix,
                  const float* residual, PRODUCT_PARAMETERS) {
    Shared& shared = shared_memory<Shared>();
    const int lane = lane_id(), warp = warp_id(), first_tile = blockIdx.x * TILES,
              first_pair = blockIdx.y * BLOCK_SLOTS;
    const int own_pair = first_pair + lane % BLOCK_SLOTS;
    let_next_kernel_start();
    if (first_pair >= token_count(counts) * SLOTS) return wait_for_inputs();

    // An item is (slot * UNITS + unit) * BLOCK_TILES + tile.
    constexpr int ITEMS = BLOCK_SLOTS * Matrix::UNITS * BLOCK_TILES;
    const int first_item = warp * ITEMS / WARPS, end_item = (warp + 1) * ITEMS / WARPS;
    int experts = expert_of<SLOTS, EXPERTS>(ids, own_pair);
    const auto slot_of = [](int item) { return item / (Matrix::UNITS * BLOCK_TILES); };
    const auto unit_of = [](int item) { return item / BLOCK_TILES % Matrix::UNITS; };
    const auto weights_of = [&](int item) { return GATED && item % BLOCK_TILES >= TILES ? weight1 : weight0; };
    const auto address_of = [&](int item) {
        return Matrix::unit(weights_of(item), first_tile + item % TILES, unit_of(item),
                            __shfl_sync(ALL_LANES, experts, slot_of(item)));
    };
    const auto fetch = [&](int item, int stage) {
        if (item < end_item)
            shared.filled[warp][stage].warp_copy<true>({{shared.rings[warp][stage], address_of(item), Tiles::BYTES}});
    };
    Barrier::init_for_copies(shared.filled[warp]);
    // A weighted sum follows another product by the same experts, so the ids are most likely final already.
    for (int item = first_item; MIXED && item < min(first_item + STAGES, end_item); item++) {
        const char* unit = address_of(item);
        if (lane == 0) prefetch_bytes(unit, Tiles::BYTES);
    }
    if (NORM_WEIGHT && 32 * threadIdx.x < COLUMNS) prefetch_line(norm_weight + 32 * threadIdx.x);
    Tiles::prepare();
    wait_for_inputs();

    const auto row_of = [&](int item) {
        return x + u64((first_pair + slot_of(item)) / (SLOTS / ROWS_PER_TOKEN)) * COLUMNS;
    };
    ColumnLoad<Tiles::SLABS> column;
    column.load(row_of(first_item), norm_weight, unit_of(first_item), 1);
    experts = expert_of<SLOTS, EXPERTS>(ids, own_pair);
    const float shares = MIXED ? __ldcg(mix + own_pair) : 1;
    UNROLL for (int stage = 0; stage < STAGES; stage++) fetch(first_item + stage, stage);

    // Each thread finishes one row.
    const int row = min(first_tile * TILE_ROWS + threadIdx.x % (TILES * TILE_ROWS), Matrix::ROWS - 1);
    const float carried = RESIDUAL ? __ldcg(residual + u64(blockIdx.y) * Matrix::ROWS + row) : 0;
    float biases[2] = {};
    UNROLL for (int slot = 0; slot < BLOCK_SLOTS; slot++) {
        const int at = __shfl_sync(ALL_LANES, experts, slot) * Matrix::ROWS + row;
        if (BIASES & 1) biases[0] += __shfl_sync(ALL_LANES, shares, slot) * __ldcg(bias0 + at);
        if (BIASES & 2) biases[1] += __ldcg(bias1 + at);
    }
    for (int i = lane; i < BLOCK_TILES * TILE_ROWS; i += 32) (&shared.sums[warp][0][0])[i] = 0;

    float squares = 0, column_factor = 0;
    RingCursor<STAGES> ring;
    LaneOperands operands;
    for (int item = first_item; item < end_item; item++, ring.advance()) {
        const int tile = item % BLOCK_TILES, slot = slot_of(item), next_column = item - tile + BLOCK_TILES;
        const float* row_factors = Matrix::row_factors(weights_of(item), __shfl_sync(ALL_LANES, experts, slot));
        const float2 factors = __ldg(reinterpret_cast<const float2*>(
                                         row_factors + min(first_tile + item % TILES, Matrix::TILES - 1) * TILE_ROWS) +
                                     lane / 4);
        if (item == first_item || tile == 0) {
            if (NORM && tile == 0 && (!MIXED || slot == 0)) squares += column.sum_of_squares(0);
            column_factor = column.convert(0, shared.activations[warp]) * __shfl_sync(ALL_LANES, shares, slot);
            if (next_column < end_item) column.load(row_of(next_column), norm_weight, unit_of(next_column), 1);
            __syncwarp();
            operands.load(shared.activations[warp]);
        }
        shared.filled[warp][ring.stage].wait(ring.phase);
        float sums[4];
        multiply_unit<Tiles>(sums, shared.rings[warp][ring.stage], operands);
        if (lane % 4 == 0) {
            float2& rows = reinterpret_cast<float2*>(shared.sums[warp][tile])[lane / 4];
            rows = {rows.x + sums[0] * column_factor * factors.x, rows.y + sums[2] * column_factor * factors.y};
        }
        __syncwarp();
        fetch(item + STAGES, ring.stage);
    }
    if (NORM) squares = warp_sum(squares);
    if (lane == 0) shared.squares[warp] = squares;
    __syncthreads();

    if (threadIdx.x >= TILES * TILE_ROWS || first_tile * TILE_ROWS + threadIdx.x >= Matrix::ROWS) return;
    float sums[MATRICES] = {}, square_sum = 0;
    UNROLL for (int w = 0; w < WARPS; w++) {
        UNROLL for (int m = 0; m < MATRICES; m++) sums[m] += (&shared.sums[w][m * TILES][0])[threadIdx.x];
        square_sum += shared.squares[w];
    }
    const float factor = NORM ? rsqrtf(square_sum * (1.0f / COLUMNS) + EPSILON) : 1;
    y0[u64(blockIdx.y) * Matrix::ROWS + row] =
        activate(sums[0] * factor + biases[0], sums[MATRICES - 1] * factor + biases[1]) + carried;
}
