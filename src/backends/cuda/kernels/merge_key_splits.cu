// Joins the splits of the keys in a fixed order, adds the sink and rotates the result back.
// One warp for each head of each query token; a lane holds the elements lane + 32 * i.
//
// From the host, beyond key_splits.cuh: THREADS.
#include "hadamard.cuh"
#include "key_splits.cuh"
#include "ordered_softmax.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_key_splits(const int* counts, const Sequence* sequences, const float* records, const float* sinks, float* y) {
    constexpr int COUNT = round_up(ValuePages::HEAD_SIZE, ROTATION ? ROTATION : 32) / 32;
    constexpr int BATCH = COUNT <= 4 ? 16 : 4;  // splits whose loads are in flight together
    const int lane = lane_id(), index = blockIdx.x * (THREADS / 32) + warp_id(), head = index % HEADS;
    let_next_kernel_start();
    const Share share = find_share<true>(sequences, sequence_count(counts), index / HEADS);
    wait_for_inputs();
    if (share.splits == 0) return;
    const int row = (index / HEADS - share.first_query_token) * GROUP + head % GROUP, cache_head = head / GROUP;
    const int first_item = share.first_item + row / CHUNK_ROWS * share.splits;

    float sums[COUNT] = {}, reference = LOWEST, total = 0;
    for (int first = 0; first < share.splits; first += BATCH) {
        float2 weights[BATCH];  // reference and total
        float parts[BATCH][COUNT] = {}, top = reference;
        UNROLL for (int j = 0; j < BATCH; j++) {
            weights[j] = {LOWEST, 0};
            if (first + j >= share.splits) continue;
            const float* record = records + record_offset(first_item + first + j, cache_head, row % CHUNK_ROWS);
            weights[j] = __ldcg(reinterpret_cast<const float2*>(record + REFERENCE_AT));
            UNROLL for (int i = 0; i < COUNT; i++) if (lane + 32 * i < ValuePages::HEAD_SIZE) parts[j][i] =
                __ldcg(record + lane + 32 * i);
        }
        if (SEGMENT_KEYS > 0) {
            UNROLL for (int j = 0; j < BATCH; j++) {
                const Fold fold(reference, weights[j].x);
                total = fold(total, weights[j].y);
                UNROLL for (int i = 0; i < COUNT; i++) sums[i] = fold(sums[i], parts[j][i]);
            }
            continue;
        }
        UNROLL for (const float2& weight : weights) top = fmaxf(top, weight.x);
        const float shrink = fast_exp2(reference - top);
        reference = top, total *= shrink;
        UNROLL for (float& sum : sums) sum *= shrink;
        UNROLL for (int j = 0; j < BATCH; j++) {
            const float weight = fast_exp2(weights[j].x - reference);
            total += weight * weights[j].y;
            UNROLL for (int i = 0; i < COUNT; i++) sums[i] += weight * parts[j][i];
        }
    }
    const float factor = normalizer(reference, total, sinks, head);
    hadamard<ROTATION>(sums);
    float* output = y + share.sequence.query(row, cache_head) * OUTPUT_SIZE;
    UNROLL for (int i = 0; i < COUNT; i++) if (lane + 32 * i < OUTPUT_SIZE) output[lane + 32 * i] = sums[i] * factor;
}
