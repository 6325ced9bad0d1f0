// Prepares activations for gemm.cu: normalized, scaled to fill the f16 range, in the order of weight tiles' columns,
// and laid out as its shared memory wants them, so that it loads them with plain bulk copies. One block for each token.
//
// The result is [64 columns][token][128 bytes], as SwizzledRows, and for each token the factor to multiply sums by.
//
// For experts a token has ROWS_PER_TOKEN rows, each staged COPIES times, at the places that group_tokens.cu chose.
//
// From the host: EXPERTS, ROWS_PER_TOKEN, COPIES, COLUMNS, PADDED_COLUMNS, NORM, NORM_WEIGHT, EPSILON, THREADS and
// token_count().
#include "weight_tiles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    stage_tokens(const int* counts, const float* x, const float* norm_weight, uint4* staged, float* token_factors,
                 u32* arrivals, u64 padded_tokens, u64 arrival_count, const int* places) {
    constexpr int STEPS = PADDED_COLUMNS / 16, EACH = ceil_div(STEPS, THREADS), WARPS = THREADS / 32;
    __shared__ float warp_squares[WARPS];
    __shared__ u32 warp_largest[WARPS];
    const int token = blockIdx.x, tokens = token_count(counts) * ROWS_PER_TOKEN, lane = lane_id();
    let_next_kernel_start();
    wait_for_inputs();
    for (u32 i = token * THREADS + threadIdx.x; i < arrival_count; i += gridDim.x * THREADS) arrivals[i] = 0;
    if (token >= tokens) return;

    const auto place_of = [&](int copy) { return EXPERTS ? __ldcg(places + token * COPIES + copy) : token; };
    float4 values[EACH][4];
    float squares = 0, largest = 0;
    UNROLL for (int i = 0; i < EACH; i++) {
        const int step = i * THREADS + threadIdx.x;
        UNROLL for (int t = 0; t < 4; t++) {
            const int column = step / SLAB_STEPS * SLAB_COLUMNS + 32 * t + step % SLAB_STEPS * 4;
            const auto four = [&](const float* row) {
                return column < COLUMNS ? __ldcg(reinterpret_cast<const float4*>(row + column)) : float4{};
            };
            float4 v = four(x + u64(token) * COLUMNS);
            squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
            if (NORM_WEIGHT) {
                const float4 w = four(norm_weight);
                v = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
            }
            largest = fmaxf(largest, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
            values[i][t] = v;
        }
    }
    const u32 own_largest = __reduce_max_sync(ALL_LANES, magnitude_bits(largest));
    if (NORM) squares = warp_sum(squares);
    if (lane == 0) warp_squares[threadIdx.x / 32] = squares, warp_largest[threadIdx.x / 32] = own_largest;
    __syncthreads();
    const RangeScale range(__reduce_max_sync(ALL_LANES, warp_largest[lane % WARPS]));

    UNROLL for (int i = 0; i < EACH; i++) {
        const int step = i * THREADS + threadIdx.x;
        if (step >= STEPS) break;
        Pair first[4], second[4];
        UNROLL for (int t = 0; t < 4; t++) {
            const float4& v = values[i][t];
            first[t] = pack(v.x * range.scale, v.y * range.scale),
            second[t] = pack(v.z * range.scale, v.w * range.scale);
        }
        UNROLL for (int copy = 0; copy < COPIES; copy++) {
            const u32 place = place_of(copy);
            uint4* row = staged + (step / 4 * padded_tokens + place) * 8;
            row[(step % 4 * 2) ^ place % 8] = {first[0], first[1], first[2], first[3]};
            row[(step % 4 * 2 + 1) ^ place % 8] = {second[0], second[1], second[2], second[3]};
        }
    }
    if (threadIdx.x >= 32) return;
    const float square_sum = NORM ? warp_sum(lane < WARPS ? warp_squares[lane] : 0) : 0;
    for (int copy = lane; copy < COPIES; copy += 32)
        token_factors[place_of(copy)] = range.inverse * (NORM ? rsqrtf(square_sum * (1.0f / COLUMNS) + EPSILON) : 1);
}
