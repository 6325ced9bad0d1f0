// The product of up to eight tokens with tiled weights, at the speed at which memory delivers the weights.
//
// A block takes TILES tiles of rows in each of ROUNDS rounds. Their units are dealt to the warps column by column.
// Each warp streams its units through a ring of its own, which it starts to fill before the previous kernel ends, and
// converts only the activations of its own columns. So the warps first meet when they add up their sums.
//
// From the host, beyond what the includes ask for: NORM, EPSILON, TILES, ROUNDS, WARPS, STAGES, STAGE_BYTES and
// token_count().
#include "async_copy.cuh"
#include "matvec_unit.cuh"
#include "product_epilogue.cuh"

constexpr int THREADS = 32 * WARPS, ROUND_TILES = MATRICES * TILES;

struct Shared {
    char rings[WARPS][STAGES][STAGE_BYTES];
    UnitOperands activations[WARPS];
    float sums[WARPS][ROUND_TILES][TOKENS][TILE_ROWS];
    float squares[WARPS][TOKENS];
    Barrier filled[WARPS][STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

template <class Matrix>
DEVICE void multiply_rows(const Product& product, int block, const int* counts, const float* x,
                          const float* norm_weight, const float* residual) {
    using Tiles = typename Matrix::Format;
    Shared& shared = shared_memory<Shared>();
    const int lane = lane_id(), warp = warp_id(), g = lane / 4, t = lane % 4;
    // An item is a unit of the round: column * ROUND_TILES + tile.
    constexpr int ITEMS = Matrix::UNITS * ROUND_TILES;
    const int first_item = warp * ITEMS / WARPS, end_item = (warp + 1) * ITEMS / WARPS;
    const int first_column = first_item / ROUND_TILES, end_column = ceil_div(end_item, ROUND_TILES);

    // Lane i works out the address of every 32nd unit, which keeps that arithmetic out of the loop.
    const int round_items = end_item - first_item;
    int fetched = 0;
    u64 own_unit;
    const auto fetch_next = [&](int stage) {
        if (fetched == ROUNDS * round_items) return;
        if (fetched % 32 == 0) {
            const int round = ROUNDS > 1 ? (fetched + lane) / round_items : 0;
            const int item = first_item + fetched + lane - round * round_items, tile = item % ROUND_TILES;
            const char* weights = GATED && tile >= TILES ? product.weights[MATRICES - 1] : product.weights[0];
            own_unit = u64(Matrix::unit(weights, (block * ROUNDS + round) * TILES + tile % TILES, item / ROUND_TILES));
        }
        const auto unit = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, own_unit, fetched++));
        shared.filled[warp][stage].warp_copy<true>({{shared.rings[warp][stage], unit, Tiles::BYTES}});
    };
    Barrier::init_for_copies(shared.filled[warp]);
    let_next_kernel_start();
    UNROLL for (int stage = 0; stage < STAGES; stage++) fetch_next(stage);
    if (NORM_WEIGHT && 32 * (block * THREADS + threadIdx.x) < COLUMNS)
        prefetch_line(norm_weight + 32 * (block * THREADS + threadIdx.x));
    const int tokens = token_count(counts);
    Tiles::prepare();
    wait_for_inputs();

    constexpr int OUTPUTS = TILES * TILE_ROWS * TOKENS, EACH = ceil_div(OUTPUTS, THREADS);
    constexpr bool LOAD_AHEAD = TOKENS <= 4;  // more would not fit the registers
    RingCursor<STAGES> ring;
    for (int round = 0; round < ROUNDS; round++) {
        ColumnLoad<Tiles::SLABS> next;
        if (LOAD_AHEAD) next.load(x, norm_weight, first_column, tokens);

        // What the outputs need is asked for now, so that it is there when the sums are.
        const int first_row = (block * ROUNDS + round) * TILES * TILE_ROWS;
        RowFinisher<Matrix> finishers[EACH];
        float carried[EACH];
        UNROLL for (int i = 0; i < EACH; i++) {
            const int output = i * THREADS + threadIdx.x, token = output / (TILES * TILE_ROWS);
            const int row = first_row + output % (TILES * TILE_ROWS);
            finishers[i].load(product, row);
            carried[i] =
                RESIDUAL && token < tokens && row < Matrix::ROWS ? __ldcg(residual + token * Matrix::ROWS + row) : 0;
        }
        for (int i = lane; i < ROUND_TILES * TOKENS * TILE_ROWS / 4; i += 32)
            reinterpret_cast<float4*>(shared.sums[warp])[i] = {};

        float squares[TOKENS] = {};
        for (int column = first_column; column < end_column; column++) {
            const int begin = max(first_item - column * ROUND_TILES, 0),
                      end = min(end_item - column * ROUND_TILES, ROUND_TILES);
            if (!LOAD_AHEAD) next.load(x, norm_weight, column, tokens);
            float factors[2] = {};  // of the tokens 2t and 2t + 1
            UNROLL for (int token = 0; token < TOKENS; token++) {
                if (NORM && begin == 0 && end > 0) squares[token] += next.sum_of_squares(token);
                const float factor = next.convert(token, shared.activations[warp]);
                if (token / 2 == t) factors[token % 2] = factor;
            }
            if (LOAD_AHEAD && column + 1 < end_column) next.load(x, norm_weight, column + 1, tokens);
            __syncwarp();

            LaneOperands operands;
            operands.load(shared.activations[warp]);
            int own_sums = (begin * TOKENS + 2 * t % TOKENS) * TILE_ROWS + 2 * g;
            for (int tile = begin; tile < end; tile++, own_sums += TOKENS * TILE_ROWS, ring.advance()) {
                shared.filled[warp][ring.stage].wait(ring.phase);
                float2* rows = reinterpret_cast<float2*>(&shared.sums[warp][0][0][0] + own_sums);
                const float2 before[2] = {rows[0], rows[TOKENS > 1 ? TILE_ROWS / 2 : 0]};
                float sums[4];
                multiply_unit<Tiles>(sums, shared.rings[warp][ring.stage], operands);
                __syncwarp();
                fetch_next(ring.stage);
                UNROLL for (int e = 0; e < 2; e++) if (e < TOKENS && 2 * t < TOKENS) rows[e * TILE_ROWS / 2] = {
                    before[e].x + sums[e] * factors[e], before[e].y + sums[e + 2] * factors[e]};
            }
        }
        if (NORM) {
            UNROLL for (int token = 0; token < TOKENS; token++) {
                const float sum = warp_sum(squares[token]);
                if (lane == 0) shared.squares[warp][token] = sum;
            }
        }
        __syncthreads();

        UNROLL for (int i = 0; i < EACH; i++) {
            const int output = i * THREADS + threadIdx.x, token = output / (TILES * TILE_ROWS);
            const int within = output % (TILES * TILE_ROWS), row = first_row + within;
            if (token >= tokens || row >= Matrix::ROWS) continue;
            float sums[MATRICES] = {}, square_sum = 0;
            UNROLL for (int w = 0; w < WARPS; w++) {
                UNROLL for (int m = 0; m < MATRICES; m++) sums[m] +=
                    shared.sums[w][m * TILES + within / TILE_ROWS][token][within % TILE_ROWS];
                if (NORM) square_sum += shared.squares[w][token];
            }
            const float token_factor = NORM ? rsqrtf(square_sum * (1.0f / COLUMNS) + EPSILON) : 1;
            product.y[token * Matrix::ROWS + row] =
                finishers[i](sums[0], sums[MATRICES - 1], token_factor) + carried[i];
        }
        if (ROUNDS > 1) __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matvec(const int* counts, const float* x, const float* norm_weight, const float* residual, PRODUCT_PARAMETERS) {
    with_product<TILES * ROUNDS>(blockIdx.x, PRODUCT_ARGUMENTS, [&](auto matrix, const Product& product, int block) {
        multiply_rows<decltype(matrix)>(product, block, counts, x, norm_weight, residual);
    });
}
