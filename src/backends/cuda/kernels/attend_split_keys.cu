// Attention for few queries, straight from the stored blocks. One block for each item of key_splits.cuh and cache head.
//
// Keys lie on the wide side of the tensor cores and the rows, eight to a tile, on the narrow one. Each warp streams
// its own tiles of keys and values through its own ring, so the loop has no block-wide barrier, and no block ever
// waits for another.
//
// From the host, beyond key_splits.cuh: LATENT, WARPS, STAGES, TILE_GROUPS and BLOCKS_PER_SM.
#include "async_copy.cuh"
#include "cache_operands.cuh"
#include "key_splits.cuh"

constexpr int THREADS = 32 * WARPS, TILE_KEYS = TILE_GROUPS * GROUP_TOKENS;
constexpr int VALUE_TILES = ValuePages::OCTETS / 2;

constexpr u32 KEY_BYTES = TILE_GROUPS * KeyPages::GROUP_BYTES,
              VALUE_BYTES = LATENT ? 0 : TILE_GROUPS * ValuePages::GROUP_BYTES;

struct Stage {
    char bytes[KEY_BYTES + VALUE_BYTES];

    DEVICE const char* keys(int group) const { return bytes + group * KeyPages::GROUP_BYTES; }
    DEVICE const char* values(int group) const {
        return LATENT ? keys(group) : bytes + KEY_BYTES + group * ValuePages::GROUP_BYTES;
    }
};
struct Shared {
    union {
        Stage stages[STAGES];
        float records[CHUNK_ROWS][RECORD_FLOATS];
    } warps[WARPS];
    QueryOperands<ROW_TILES> queries;
    Barrier filled[WARPS][STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

// One warp's running softmax. Element e of a fragment belongs to row 2t + e % 2 of its tile.
struct RunningRows {
    float sums[ROW_TILES][VALUE_TILES][4] = {};
    float totals[ROW_TILES][2] = {};  // of this lane's keys
    float references[ROW_TILES][2];

    DEVICE RunningRows() { UNROLL for (auto& tile : references) tile[0] = tile[1] = LOWEST; }

    DEVICE void make_room_for(const float (&scores)[TILE_GROUPS][ROW_TILES][4]) {
        float tops[ROW_TILES][2];
        bool too_large = false;
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) {
            float top = LOWEST;
            UNROLL for (const auto& group : scores) top = fmaxf(top, fmaxf(group[tile][e], group[tile][e + 2]));
            tops[tile][e] = top, too_large |= top - references[tile][e] > WEIGHT_LIMIT;
        }
        if (!__any_sync(ALL_LANES, too_large)) return;
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) {
            float top = tops[tile][e];
            UNROLL for (int distance = 4; distance < 32; distance *= 2) top =
                fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
            const float reference = fmaxf(top - HEADROOM, references[tile][e]);
            const float shrink = fast_exp2(references[tile][e] - reference);
            references[tile][e] = reference, totals[tile][e] *= shrink;
            UNROLL for (auto& fragment : sums[tile]) fragment[e] *= shrink, fragment[e + 2] *= shrink;
        }
    }

    DEVICE void add_group(const float (&scores)[ROW_TILES][4], const char* values, int stored_keys) {
        Pair weights[ROW_TILES][2];
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int run = 0; run < 2; run++) {
            const float first = fast_exp2(scores[tile][2 * run] - references[tile][0]);
            const float second = fast_exp2(scores[tile][2 * run + 1] - references[tile][1]);
            totals[tile][0] += first, totals[tile][1] += second;
            weights[tile][run] = transpose_matrix(pack<ValuePages::BF16>(first, second));
        }
        for_each_operand<ValuePages, true>(values, 0, keep_first(stored_keys), [&](int step, const Pair(&a)[4]) {
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
                mma<ValuePages::BF16>(sums[tile][step], a, weights[tile][0], weights[tile][1]);
        });
    }

    DEVICE void write(float (&records)[CHUNK_ROWS][RECORD_FLOATS]) {
        const int g = lane_id() / 4, t = lane_id() % 4;
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) {
            float *record = records[8 * tile + 2 * t + e], total = totals[tile][e];
            UNROLL for (int distance = 4; distance < 32; distance *= 2) total +=
                __shfl_xor_sync(ALL_LANES, total, distance);
            UNROLL for (int step = 0; step < VALUE_TILES; step++) record[16 * step + g] = sums[tile][step][e],
                                                                                     record[16 * step + g + 8] =
                                                                                         sums[tile][step][e + 2];
            if (g == 0) *reinterpret_cast<float4*>(record + REFERENCE_AT) = {references[tile][e], total, 0, 0};
        }
    }
};

// Joins the records of the first `warps` warps into the block's.
DEVICE void merge_warps(float* records, int rows, int warps) {
    const Shared& shared = shared_memory<Shared>();
    constexpr int QUADS = RECORD_FLOATS / 4;
    for (int i = threadIdx.x; i < rows * QUADS; i += THREADS) {
        const int row = i / QUADS, at = i % QUADS * 4;
        float reference = LOWEST;
        UNROLL for (int w = 0; w < WARPS; w++) if (w < warps) reference =
            fmaxf(reference, shared.warps[w].records[row][REFERENCE_AT]);
        float4 sum = {};
        UNROLL for (int w = 0; w < WARPS; w++) {
            if (w >= warps) continue;
            const float* record = shared.warps[w].records[row];
            const float weight = fast_exp2(record[REFERENCE_AT] - reference);
            const float4 v = *reinterpret_cast<const float4*>(record + at);
            sum = {sum.x + weight * v.x, sum.y + weight * v.y, sum.z + weight * v.z, sum.w + weight * v.w};
        }
        if (at == REFERENCE_AT) sum.x = reference;
        reinterpret_cast<float4*>(records)[i] = sum;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attend_split_keys(const int* counts, const float* queries, const char* keys, const char* values,
                      const Sequence* sequences, const int* page_table, const float* bias, u64 bias_width,
                      const float* slopes, float* records) {
    Shared& shared = shared_memory<Shared>();
    const int lane = lane_id(), warp = warp_id(), item = blockIdx.x / CACHE_HEADS,
              cache_head = blockIdx.x % CACHE_HEADS;

    Barrier::init_for_copies(shared.filled[warp]);
    const Share share = find_share<false>(sequences, sequence_count(counts), item);
    if (share.splits == 0) return wait_for_inputs();
    const Sequence& sequence = share.sequence;
    const int split = (item - share.first_item) % share.splits,
              first_row = (item - share.first_item) / share.splits * CHUNK_ROWS;
    const int rows = min(sequence.rows() - first_row, CHUNK_ROWS), last_row = first_row + rows - 1;

    // Tiles go round the splits, then round the warps. Lane i holds the page of every 32nd tile of its warp.
    const int end_key = sequence.end_key(last_row), stride = share.splits * WARPS * TILE_KEYS;
    const int block_start = (sequence.first_key(first_row) / TILE_KEYS + split) * TILE_KEYS;
    const int start = block_start + warp * share.splits * TILE_KEYS;
    const auto page_for_lane = [&](int position) {
        position += lane * stride;
        return position < end_key ? __ldg(page_table + sequence.first_entry + position / PAGE_TOKENS) : -1;
    };
    int pages = page_for_lane(start), fetched = 0;
    const auto fetch_next = [&](int stage) {
        const int position = start + fetched * stride;
        if (position >= end_key) return;
        const int page = __shfl_sync(ALL_LANES, pages, fetched % 32);
        char* to = shared.warps[warp].stages[stage].bytes;
        const Barrier::Run key_run = {to, keys + KeyPages::group_offset(page, cache_head, position), KEY_BYTES};
        const Barrier::Run value_run = {to + KEY_BYTES, values + ValuePages::group_offset(page, cache_head, position),
                                        VALUE_BYTES};
        if (LATENT)
            shared.filled[warp][stage].warp_copy<false>({key_run});
        else
            shared.filled[warp][stage].warp_copy<true>({key_run, value_run});
        if (++fetched % 32 == 0) pages = page_for_lane(position + stride);
    };

    // Any key may be one that this step writes, so before the wait they come no nearer than L2.
    if (lane < STAGES && pages >= 0) {
        prefetch_bytes(keys + KeyPages::group_offset(pages, cache_head, start + lane * stride), KEY_BYTES);
        if (!LATENT)
            prefetch_bytes(values + ValuePages::group_offset(pages, cache_head, start + lane * stride), VALUE_BYTES);
    }
    __syncwarp();
    wait_for_inputs();
    let_next_kernel_start();
    UNROLL for (int stage = 0; stage < STAGES; stage++) fetch_next(stage);
    shared.queries.load<THREADS>(queries, sequence, first_row, cache_head);
    QueryRow query_rows[ROW_TILES][2];
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) query_rows[tile][e].load(
        sequence, min(first_row + 8 * tile + lane % 4 * 2 + e, last_row), cache_head, {bias, bias_width, slopes});
    __syncthreads();

    RunningRows running;
    RingCursor<STAGES> ring;
    const int all_see_from = sequence.first_key(last_row), all_see_until = sequence.end_key(first_row);
    for (int position = start; position < end_key; position += stride, ring.advance()) {
        const Stage& stage = shared.warps[warp].stages[ring.stage];
        shared.filled[warp][ring.stage].wait(ring.phase);
        float scores[TILE_GROUPS][ROW_TILES][4] = {};
        UNROLL for (int group = 0; group < TILE_GROUPS; group++)
            shared.queries.multiply(scores[group], stage.keys(group));
        const auto for_each_score = [&](auto change) {
            UNROLL for (int group = 0; group < TILE_GROUPS; group++) UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
                UNROLL for (int e = 0; e < 4; e++) change(scores[group][tile][e], query_rows[tile][e % 2],
                                                          position + group * GROUP_TOKENS + e / 2 * 8 + lane / 4);
        };
        for_each_score([](float& score, const QueryRow& row, int key) { score = row.score(score, key); });
        if (position < all_see_from || position + TILE_KEYS > all_see_until)
            for_each_score(
                [](float& score, const QueryRow& row, int key) { score = row.sees(key) ? score : minus_infinity(); });

        running.make_room_for(scores);
        UNROLL for (int group = 0; group < TILE_GROUPS; group++)
            running.add_group(scores[group], stage.values(group), end_key - position - group * GROUP_TOKENS);
        __syncwarp();
        fetch_next(ring.stage);
    }

    if (start < end_key) running.write(shared.warps[warp].records);
    __syncthreads();
    const int busy_warps = end_key > block_start ? ceil_div(end_key - block_start, share.splits * TILE_KEYS) : 0;
    merge_warps(records + record_offset(item, cache_head, 0), rows, busy_warps);
}
