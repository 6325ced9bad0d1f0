// Gives each slot of each token a place among the staged tokens, those of one expert together, and cuts them into the
// runs that gemm.cu takes. One block, with a thread for each expert.
//
// The order within an expert varies from launch to launch. No result depends on it: a token's sums are its own.
//
// From the host: EXPERTS, SLOTS, BLOCK_TOKENS and token_count().
#include "token_runs.cuh"

constexpr int THREADS = 1024;
static_assert(EXPERTS <= THREADS, "an expert has a thread");

DEVICE int sum_before(int value, int& total) {
    __shared__ int warp_totals[THREADS / 32];
    const int own = inclusive_sum_across_lanes(value);
    __syncthreads();
    if (lane_id() == 31) warp_totals[threadIdx.x / 32] = own;
    __syncthreads();
    total = __reduce_add_sync(ALL_LANES, warp_totals[lane_id()]);
    return own - value + __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? warp_totals[lane_id()] : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    group_tokens(const int* counts, const int* ids, int* places, int* output_rows, TokenRun* runs, u64 run_count) {
    __shared__ int next[THREADS];
    const int expert = threadIdx.x, pairs = token_count(counts) * SLOTS;
    next[expert] = 0;
    let_next_kernel_start();
    wait_for_inputs();
    __syncthreads();
    for (int pair = threadIdx.x; pair < pairs; pair += THREADS)
        atomicAdd(&next[expert_of<SLOTS, EXPERTS>(ids, pair)], 1);
    __syncthreads();

    // Runs start at multiples of eight, the period of the staged rows' swizzle.
    const int count = next[expert];
    int total;
    const int first = sum_before(round_up(count, 8), total);
    int run = sum_before(ceil_div(count, BLOCK_TOKENS), total);
    for (int at = 0; at < count; at += BLOCK_TOKENS)
        runs[run++] = {expert, first + at, first + min(at + BLOCK_TOKENS, count)};
    for (run = total + threadIdx.x; run < run_count; run += THREADS) runs[run] = {};
    next[expert] = first;
    __syncthreads();
    for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
        const int place = atomicAdd(&next[expert_of<SLOTS, EXPERTS>(ids, pair)], 1);
        places[pair] = place, output_rows[place] = pair;
    }
}
