// The product of many tokens with tiled weights, which are unpacked in registers straight into the tensor cores.
//
// A block multiplies 8 * WARP_TILES tiles with BLOCK_TOKENS tokens from stage_tokens.cu, over one of SPLITS parts of
// the columns. Each warp streams its own weights; all share a ring of activations. While one warpgroup unpacks, the
// other one's products run.
//
// With EXPERTS, the tokens are grouped by group_tokens.cu, and a block takes one run of them and its expert's weights.
// With MIXED too, a slot's product waits in global memory, and the block that ends a token's last one adds them up.
//
// With FOLDS above 1, one block sums the parts that so many splits would have, and adds them up as they would.
//
// From the host, beyond product_epilogue.cuh: EXPERTS, SLOTS, MIXED, BLOCK_TOKENS, WARP_TILES, SPLITS, FOLDS,
// CHUNK_STEPS, TOKEN_STAGES, WEIGHT_STAGES, UNIT_BYTES, READ_ONCE, BLOCKS_PER_SM and token_count().
#include "product_epilogue.cuh"
#include "token_runs.cuh"
#include "warpgroup.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int OUTPUT_TILES = WARP_TILES / MATRICES;  // of a warp; gated, its two tiles make one of outputs
constexpr int SUMS = BLOCK_TOKENS / 2;               // in each thread for each tile
constexpr int PANELS = CHUNK_STEPS / 4, PANEL_BYTES = BLOCK_TOKENS * 128;
// A stage is refilled this many chunks after its use, so that waiting for the other warpgroup is rare.
constexpr int REFILL_LAG = TOKEN_STAGES > 3 ? 2 : 1;

struct Shared {
    char tokens[TOKEN_STAGES][PANELS][PANEL_BYTES];
    char weights[WARPS][WEIGHT_STAGES][WARP_TILES][UNIT_BYTES];
    Barrier tokens_filled[TOKEN_STAGES], tokens_used[TOKEN_STAGES], weights_filled[WARPS][WEIGHT_STAGES];
    u32 arrived_before;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

struct Staged {
    const char* tokens;
    const float* token_factors;
    u64 padded_tokens;
    float4* partial_sums;
    u32* arrivals;
    const int* output_rows;  // with EXPERTS, of each staged token
    TokenRun run;            // this block's
    const float* mix;
};

// Adds up the splits in a fixed order. True in the block that arrives last, which then holds the whole sums.
DEVICE bool join_splits(float (&sums)[WARP_TILES][SUMS], const Staged& staged) {
    constexpr int RUNS = WARP_TILES * SUMS / 4;
    const u32 output_block = blockIdx.y * gridDim.x + blockIdx.x;
    float4* partial = staged.partial_sums + u64(output_block) * SPLITS * RUNS * THREADS + threadIdx.x;
    float* flat = &sums[0][0];
    UNROLL for (int i = 0; i < RUNS; i++) __stcg(partial + (blockIdx.z * RUNS + i) * THREADS,
                                                 {flat[4 * i], flat[4 * i + 1], flat[4 * i + 2], flat[4 * i + 3]});
    Shared& shared = shared_memory<Shared>();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        shared.arrived_before = atomicAdd(staged.arrivals + output_block, 1);
        __threadfence();
    }
    __syncthreads();
    if (shared.arrived_before != SPLITS - 1) return false;
    UNROLL for (int i = 0; i < 4 * RUNS; i++) flat[i] = 0;
    UNROLL for (int split = 0; split < SPLITS; split++) {
        UNROLL for (int i = 0; i < RUNS; i++) {
            const float4 v = __ldcg(partial + (split * RUNS + i) * THREADS);
            flat[4 * i] += v.x, flat[4 * i + 1] += v.y, flat[4 * i + 2] += v.z, flat[4 * i + 3] += v.w;
        }
    }
    return true;
}

template <class Matrix>
DEVICE void write_outputs(const float (&sums)[WARP_TILES][SUMS], const Product& product, int first_tile,
                          const Staged& staged, const float* residual) {
    // Loads are issued a batch at a time: one by one, each would wait for the store before it.
    constexpr int BATCH = SUMS / 2 < 16 ? SUMS / 2 : 16;
    const int lane = lane_id(), first_token = staged.run.first + lane % 4 * 2, tokens = staged.run.end;
    UNROLL for (int tile = 0; tile < OUTPUT_TILES; tile++) {
        const int row = (first_tile + tile) * TILE_ROWS + lane / 4 * 2;
        if (row >= Matrix::ROWS) continue;
        const bool second_row = Matrix::ROWS % 2 == 0 || row + 1 < Matrix::ROWS;
        RowFinisher<Matrix> finishers[2];
        finishers[0].load(product, row, staged.run.expert), finishers[1].load(product, row + 1, staged.run.expert);
        const float *own = sums[tile], *up = sums[GATED ? 1 : tile];
        UNROLL for (int first = 0; first < SUMS / 2; first += BATCH) {
            float factors[BATCH];
            int output_rows[BATCH];
            float2 carried[BATCH] = {};
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int token = first_token + (first + i) / 2 * 8 + i % 2;
                factors[i] = __ldcg(staged.token_factors + token);
                output_rows[i] = EXPERTS ? __ldcg(staged.output_rows + token) : token;
                if (!RESIDUAL || MIXED || token >= tokens) continue;
                const float* from = residual + u64(token) * Matrix::ROWS + row;
                carried[i] = Matrix::ROWS % 2 == 0 ? __ldcg(reinterpret_cast<const float2*>(from))
                                                   : float2{__ldcg(from), __ldcg(from + second_row)};
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int token = first_token + (first + i) / 2 * 8 + i % 2, at = (first + i) / 2 * 4 + i % 2;
                const float2 rows = {__fadd_rn(finishers[0](own[at], up[at], factors[i]), carried[i].x),
                                     __fadd_rn(finishers[1](own[at + 2], up[at + 2], factors[i]), carried[i].y)};
                float* to = (MIXED ? &staged.partial_sums->x : product.y) + u64(output_rows[i]) * Matrix::ROWS + row;
                if (token >= tokens) continue;
                if (Matrix::ROWS % 2 == 0) {
                    *reinterpret_cast<float2*>(to) = rows;
                } else {
                    to[0] = rows.x;
                    if (second_row) to[1] = rows.y;
                }
            }
        }
    }
}

// Gives this block's rows of the weighted sum, for each token whose other slots have all been written.
template <class Matrix>
DEVICE void mix_slots(float* y, int block, const Staged& staged, const float* residual) {
    constexpr int BLOCK_QUADS = WARPS * OUTPUT_TILES * TILE_ROWS / 4, QUADS = Matrix::ROWS / 4;
    constexpr int TOKENS_AT_ONCE = THREADS / BLOCK_QUADS, BATCH = SLOTS <= 8 ? 2 : 1;
    Shared& shared = shared_memory<Shared>();
    int* complete_tokens = reinterpret_cast<int*>(shared.tokens);
    if (threadIdx.x == 0) shared.arrived_before = 0;
    __syncthreads();
    if (const int place = staged.run.first + threadIdx.x; place < staged.run.end) {
        const int token = __ldcg(staged.output_rows + place) / SLOTS;
        __threadfence();
        if (atomicAdd(staged.arrivals + token * gridDim.x + block, 1) == SLOTS - 1) {
            __threadfence();
            complete_tokens[atomicAdd(&shared.arrived_before, 1)] = token;
        }
    }
    __syncthreads();

    const int count = shared.arrived_before, quad = block * BLOCK_QUADS + threadIdx.x % BLOCK_QUADS;
    for (int first = threadIdx.x / BLOCK_QUADS; first < count && quad < QUADS; first += BATCH * TOKENS_AT_ONCE) {
        u64 tokens[BATCH];
        float4 sums[BATCH] = {};
        UNROLL for (int i = 0; i < BATCH; i++) {
            const u64 token = tokens[i] = complete_tokens[min(first + i * TOKENS_AT_ONCE, count - 1)];
            float4& sum = sums[i];
            if (RESIDUAL) sum = __ldcg(reinterpret_cast<const float4*>(residual) + token * QUADS + quad);
            _Pragma("unroll 16") for (int slot = 0; slot < SLOTS; slot++) {
                const float share = __ldcg(staged.mix + token * SLOTS + slot);
                const float4 v = __ldcg(staged.partial_sums + (token * SLOTS + slot) * QUADS + quad);
                sum = {__fmaf_rn(share, v.x, sum.x), __fmaf_rn(share, v.y, sum.y), __fmaf_rn(share, v.z, sum.z),
                       __fmaf_rn(share, v.w, sum.w)};
            }
        }
        UNROLL for (int i = 0; i < BATCH; i++) if (first + i * TOKENS_AT_ONCE < count) reinterpret_cast<float4*>(
            y)[tokens[i] * QUADS + quad] = sums[i];
    }
}

template <class Matrix>
DEVICE void multiply_block(const Product& product, int block, const Staged& staged, const float* residual) {
    using Tiles = typename Matrix::Format;
    constexpr int SLAB_CHUNKS = SLAB_STEPS / CHUNK_STEPS, UNIT_CHUNKS = Tiles::SLABS * SLAB_CHUNKS;
    Shared& shared = shared_memory<Shared>();
    const int lane = lane_id(), warp = warp_id(), first_tile = (block * WARPS + warp) * OUTPUT_TILES;
    const int first_unit = blockIdx.z * Matrix::UNITS / SPLITS, end_unit = (blockIdx.z + 1) * Matrix::UNITS / SPLITS;

    const auto fetch_weights = [&](int unit, int stage) {
        if (unit >= end_unit) return;
        Barrier::Run runs[WARP_TILES];
        UNROLL for (int i = 0; i < WARP_TILES; i++) runs[i] = {
            shared.weights[warp][stage][i],
            Matrix::unit(product.weights[GATED ? i : 0], first_tile + (GATED ? 0 : i), unit, staged.run.expert),
            Tiles::BYTES};
        shared.weights_filled[warp][stage].warp_copy<READ_ONCE>(runs);
    };
    // Warp 0 alone calls this. A fresh barrier counts as having completed the phase before its first.
    RingCursor<TOKEN_STAGES> refill;
    int refill_chunk = first_unit * UNIT_CHUNKS;
    const auto fetch_tokens = [&] {
        if (refill_chunk >= end_unit * UNIT_CHUNKS) return;
        shared.tokens_used[refill.stage].wait(refill.phase ^ 1);
        Barrier::Run runs[PANELS];
        UNROLL for (int i = 0; i < PANELS; i++) runs[i] = {
            shared.tokens[refill.stage][i],
            staged.tokens + ((refill_chunk * PANELS + i) * staged.padded_tokens + staged.run.first) * 128, PANEL_BYTES};
        shared.tokens_filled[refill.stage].warp_copy<false>(runs);
        refill.advance(), refill_chunk++;
    };

    Barrier::init_for_copies(shared.weights_filled[warp]);
    if (threadIdx.x == 0)
        UNROLL for (int stage = 0; stage < TOKEN_STAGES; stage++) shared.tokens_used[stage].init(WARPS);
    if (warp == 0) Barrier::init_for_copies(shared.tokens_filled);
    __syncthreads();
    UNROLL for (int stage = 0; stage < WEIGHT_STAGES; stage++) fetch_weights(first_unit + stage, stage);
    Tiles::prepare();
    wait_for_inputs();
    let_next_kernel_start();
    if (warp == 0)
        for (int i = 0; i < TOKEN_STAGES - REFILL_LAG; i++) fetch_tokens();

    float sums[WARP_TILES][SUMS] = {}, folded[WARP_TILES][SUMS] = {};
    int folds = 0;
    RingCursor<WEIGHT_STAGES> weight_ring;
    RingCursor<TOKEN_STAGES> token_ring;
    for (int unit = first_unit; unit < end_unit; unit++, weight_ring.advance()) {
        shared.weights_filled[warp][weight_ring.stage].wait(weight_ring.phase);
        typename Tiles::Slab slabs[WARP_TILES];
        UNROLL for (int chunk = 0; chunk < UNIT_CHUNKS; chunk++, token_ring.advance()) {
            Pair a[WARP_TILES][CHUNK_STEPS][4];
            UNROLL for (int i = 0; i < WARP_TILES; i++) {
                if (chunk % SLAB_CHUNKS == 0)
                    slabs[i].load(shared.weights[warp][weight_ring.stage][i], chunk / SLAB_CHUNKS, lane);
                UNROLL for (int step = 0; step < CHUNK_STEPS; step++) {
                    slabs[i].fragment(chunk % SLAB_CHUNKS * CHUNK_STEPS + step, a[i][step]);
                    pin(a[i][step]);
                }
                pin(sums[i]);
            }
            shared.tokens_filled[token_ring.stage].wait(token_ring.phase);
            begin_products();
            UNROLL for (int step = 0; step < CHUNK_STEPS; step++) {
                const SwizzledRows b = {shared_address(shared.tokens[token_ring.stage][step / 4]), step % 4};
                UNROLL for (int i = 0; i < WARP_TILES; i++) multiply_add<false, false>(sums[i], a[i][step], b);
            }
            commit_products();
            __syncwarp();
            if (chunk == UNIT_CHUNKS - 1) fetch_weights(unit + WEIGHT_STAGES, weight_ring.stage);
            if (warp == 0) fetch_tokens();
            __syncwarp();
            wait_for_products<0>();
            UNROLL for (int i = 0; i < WARP_TILES; i++) pin(sums[i]);
            if (lane == 0) shared.tokens_used[token_ring.stage].arrive();
        }
        if (FOLDS > 1 && unit + 1 == (folds + 1) * Matrix::UNITS / FOLDS) {
            UNROLL for (int i = 0; i < WARP_TILES; i++) UNROLL for (int j = 0; j < SUMS; j++) folded[i][j] +=
                sums[i][j],
                sums[i][j] = 0;
            folds++;
        }
    }
    if (SPLITS > 1 && !join_splits(sums, staged)) return;
    write_outputs<Matrix>(FOLDS > 1 ? folded : sums, product, first_tile, staged, residual);
    if constexpr (MIXED) mix_slots<Matrix>(product.y, block, staged, residual);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm(const int* counts, const char* staged_tokens, const float* token_factors, u32* arrivals, u64 padded_tokens,
         float4* partial_sums, const TokenRun* runs, const int* output_rows, const float* mix, const float* residual,
         PRODUCT_PARAMETERS) {
    // Blocks that run together share the larger operand: a matrix's rows, or an expert's tokens.
    const int row_block = EXPERTS ? blockIdx.x : blockIdx.y, first_token = blockIdx.x * BLOCK_TOKENS;
    if (EXPERTS) wait_for_inputs();
    const TokenRun run = EXPERTS ? load_run(runs + blockIdx.y) : TokenRun{0, first_token, token_count(counts)};
    if (run.first >= run.end) return wait_for_inputs();
    const Staged staged = {staged_tokens, token_factors, padded_tokens, partial_sums, arrivals, output_rows, run, mix};
    with_product<WARPS * OUTPUT_TILES>(row_block, PRODUCT_ARGUMENTS,
                                       [&](auto matrix, const Product& product, int block) {
                                           multiply_block<decltype(matrix)>(product, block, staged, residual);
                                       });
}
