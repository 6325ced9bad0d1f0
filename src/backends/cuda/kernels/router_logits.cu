// The product of normalized tokens with an f32 router, in f32: a rounding here would change which experts run.
// A block takes TOKENS tokens and ROWS experts, and its threads share the columns.
//
// From the host: EXPERTS, COLUMNS, TOKENS, ROWS, THREADS, NORM, NORM_WEIGHT, EPSILON and token_count().
#include "ptx.cuh"

DEVICE float dot(const float4& a, const float4& b, float sum) {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    router_logits(const int* counts, const float4* x, const float4* router, const float* bias,
                  const float4* norm_weight, float* logits) {
    constexpr int QUADS = COLUMNS / 4, WARPS = THREADS / 32;
    __shared__ float warp_sums[WARPS][TOKENS][ROWS + 1];
    const int tokens = token_count(counts), first_row = blockIdx.x * ROWS, first_token = blockIdx.y * TOKENS;
    const auto row_of = [&](int row) { return router + u64(min(first_row + row, EXPERTS - 1)) * QUADS; };
    let_next_kernel_start();
    for (int quad = 8 * threadIdx.x; blockIdx.y == 0 && quad < QUADS; quad += 8 * THREADS) {
        UNROLL for (int row = 0; row < ROWS; row++) prefetch_line(row_of(row) + quad);
        if (NORM_WEIGHT) prefetch_line(norm_weight + quad);
    }
    wait_for_inputs();
    if (first_token >= tokens) return;

    float sums[TOKENS][ROWS + 1] = {};  // the last is the sum of squares
#pragma unroll(TOKENS* ROWS > 8 ? 1 : 4)
    for (int quad = threadIdx.x; quad < QUADS; quad += THREADS) {
        float4 weights[ROWS];
        UNROLL for (int row = 0; row < ROWS; row++) weights[row] = __ldcg(row_of(row) + quad);
        const float4 w = NORM_WEIGHT ? __ldcg(norm_weight + quad) : float4{1, 1, 1, 1};
        UNROLL for (int token = 0; token < TOKENS; token++) {
            const float4 v = __ldcg(x + u64(min(first_token + token, tokens - 1)) * QUADS + quad);
            const float4 weighted = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
            UNROLL for (int row = 0; row < ROWS; row++) sums[token][row] =
                dot(weighted, weights[row], sums[token][row]);
            sums[token][ROWS] = dot(v, v, sums[token][ROWS]);
        }
    }
    UNROLL for (int token = 0; token < TOKENS; token++) UNROLL for (int row = 0; row <= ROWS; row++) {
        const float sum = warp_sum(sums[token][row]);
        if (lane_id() == 0) warp_sums[threadIdx.x / 32][token][row] = sum;
    }
    __syncthreads();

    const int token = threadIdx.x / ROWS, row = threadIdx.x % ROWS;
    if (token >= TOKENS || first_token + token >= tokens || first_row + row >= EXPERTS) return;
    float sum = 0, squares = 0;
    UNROLL for (int w = 0; w < WARPS; w++) sum += warp_sums[w][token][row], squares += warp_sums[w][token][ROWS];
    if (NORM) sum *= rsqrtf(squares * (1.0f / COLUMNS) + EPSILON);
    logits[u64(first_token + token) * EXPERTS + first_row + row] = sum + (bias ? __ldcg(bias + first_row + row) : 0);
}
