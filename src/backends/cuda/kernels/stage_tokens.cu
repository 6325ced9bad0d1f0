// Prepares activations for gemm.cu: normalized, scaled to fill the f16 range, in the order of weight tiles' columns,
// and laid out as its shared memory wants them, so that it loads them with plain bulk copies. One block for each token.
//
// The result is [64 columns][token][128 bytes], as SwizzledRows, and for each token the factor to multiply sums by.
//
// For experts a token has ROWS_PER_TOKEN rows, each staged COPIES times, at the places that group_tokens.cu chose.
//
// From the host, beyond token_staging.cuh: EXPERTS, ROWS_PER_TOKEN, COPIES, THREADS and token_count().
#include "token_staging.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    stage_tokens(const int* counts, const float* x, const float* norm_weight, uint4* staged, float* token_factors,
                 u32* arrivals, u64 padded_tokens, u64 arrival_count, const int* places) {
    constexpr int WARPS = THREADS / 32, EACH = ceil_div(TOKEN_PIECES, WARPS);
    __shared__ TokenSummary summary;
    const int token = blockIdx.x, tokens = token_count(counts) * ROWS_PER_TOKEN, lane = lane_id(), warp = warp_id();
    let_next_kernel_start();
    wait_for_inputs();
    for (u32 i = token * THREADS + threadIdx.x; i < arrival_count; i += gridDim.x * THREADS) arrivals[i] = 0;
    if (token >= tokens) return;

    const auto place_of = [&](int copy) { return EXPERTS ? __ldcg(places + token * COPIES + copy) : token; };
    TokenPiece pieces[EACH];
    UNROLL for (int i = 0; i < EACH; i++) pieces[i].load(x + u64(token) * COLUMNS, norm_weight, i * WARPS + warp);
    UNROLL for (int i = 0; i < EACH; i++) if (i * WARPS + warp < TOKEN_PIECES) pieces[i].summarize(summary,
                                                                                                   i * WARPS + warp);
    __syncthreads();
    const float scale = summary.range().scale;

    UNROLL for (int i = 0; i < EACH; i++) {
        const int step = i * THREADS + threadIdx.x;
        if (step >= TOKEN_STEPS) break;
        uint2 b[4];
        UNROLL for (int t = 0; t < 4; t++) b[t] = pieces[i].operand(t, scale);
        UNROLL for (int copy = 0; copy < COPIES; copy++) {
            const u32 place = place_of(copy);
            uint4* row = staged + (step / 4 * padded_tokens + place) * 8;
            row[(step % 4 * 2) ^ place % 8] = {b[0].x, b[1].x, b[2].x, b[3].x};
            row[(step % 4 * 2 + 1) ^ place % 8] = {b[0].y, b[1].y, b[2].y, b[3].y};
        }
    }
    if (warp > 0) return;
    const float factor = summary.factor();
    for (int copy = lane; copy < COPIES; copy += 32) token_factors[place_of(copy)] = factor;
}
