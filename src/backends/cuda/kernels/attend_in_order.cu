// Attention for few queries with the arithmetic of ordered_softmax.cuh, straight from the stored blocks.
//
// A block takes items of key_splits.cuh in turn: one segment of the keys, or all of them. Its warps share out a tile's
// keys for the scores and the values' elements for the sums, so that each sum takes its keys in order.
//
// From the host, beyond key_splits.cuh: LATENT, TILE_KEYS, STAGES and BLOCKS_PER_SM.
#include "async_copy.cuh"
#include "cache_operands.cuh"
#include "key_splits.cuh"
#include "ordered_softmax.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS, TILE_GROUPS = TILE_KEYS / GROUP_TOKENS;
constexpr int WARP_GROUPS = TILE_GROUPS / WARPS;
// A span is 32 elements of the values. Warp w has the spans w, w + WARPS and so on.
constexpr int SPANS = ceil_div(ValuePages::OCTETS, 4), WARP_SPANS = ceil_div(SPANS, WARPS);
constexpr u32 KEY_BYTES = TILE_GROUPS * KeyPages::GROUP_BYTES,
              VALUE_BYTES = LATENT ? 0 : TILE_GROUPS * ValuePages::GROUP_BYTES;

struct Shared {
    char stages[STAGES][KEY_BYTES + VALUE_BYTES];
    QueryOperands<ROW_TILES> queries;
    uint2 weights[TILE_GROUPS][ROW_TILES][32];  // B operands
    float4 tops[CHUNK_ROWS];                    // of each warp
    Barrier filled[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

// Element e of a fragment belongs to row 2t + e % 2 of its tile.
struct RowSums {
    float sums[ROW_TILES][2 * WARP_SPANS][4] = {}, totals[ROW_TILES][4] = {}, references[ROW_TILES][2];

    DEVICE RowSums() { UNROLL for (auto& tile : references) tile[0] = tile[1] = LOWEST; }

    DEVICE void fold(const RowSums& segment) {
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) {
            const Fold fold(references[tile][e], segment.references[tile][e]);
            totals[tile][e] = fold(totals[tile][e], segment.totals[tile][e]);
            UNROLL for (int step = 0; step < 2 * WARP_SPANS; step++) UNROLL for (int i = e; i < 4; i += 2)
                sums[tile][step][i] = fold(sums[tile][step][i], segment.sums[tile][step][i]);
        }
    }

    DEVICE void write(float* records, int rows) const {
        const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) {
            const int row = 8 * tile + 2 * t + e;
            if (row >= rows) continue;
            float* record = records + row * RECORD_FLOATS;
            UNROLL for (int step = 0; step < 2 * WARP_SPANS; step++) {
                const int element = 32 * (step / 2 * WARPS + warp) + 16 * (step % 2) + g;
                if (element >= ValuePages::PADDED_SIZE) continue;
                record[element] = sums[tile][step][e], record[element + 8] = sums[tile][step][e + 2];
            }
            if (warp == 0 && g == 0)
                *reinterpret_cast<float2*>(record + REFERENCE_AT) = {references[tile][e], totals[tile][e]};
        }
    }
};

// A chunk's rows, and the keys that an item takes for them.
class ItemRows {
public:
    int first_key, end_key;  // the first is that of a page
    int first_row, last_row;

    DEVICE ItemRows(const Share& share, int item, int cache_head, const ScoreTerms& terms) {
        const Sequence& sequence = share.sequence;
        first_row = (item - share.first_item) / share.splits * CHUNK_ROWS;
        last_row = min(sequence.rows(), first_row + CHUNK_ROWS) - 1;
        first_key = sequence.first_key(first_row) / PAGE_TOKENS * PAGE_TOKENS, end_key = sequence.end_key(last_row);
        if (share.splits > 1) {
            const int segment = sequence.first_key(0) / SEGMENT_KEYS + (item - share.first_item) % share.splits;
            first_key = max(first_key, segment * SEGMENT_KEYS), end_key = min(end_key, (segment + 1) * SEGMENT_KEYS);
        }
        all_see_from_ = sequence.first_key(last_row), all_see_until_ = sequence.end_key(first_row);
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) rows_[tile][e].load(
            sequence, min(first_row + 8 * tile + lane_id() % 4 * 2 + e, last_row), cache_head, terms);
    }

    DEVICE void add_tile(RowSums& segment, const char* stage, int start, int warp) const {
        Shared& shared = shared_memory<Shared>();
        float scores[WARP_GROUPS][ROW_TILES][4] = {};
        find_scores(scores, stage, start, warp);
        __syncthreads();
        store_weights(scores, segment, warp);
        __syncthreads();
        constexpr bool BF16 = ValuePages::BF16;
        UNROLL for (int group = 0; group < TILE_GROUPS; group++) {
            const int position = start + group * GROUP_TOKENS;
            const uint2 keep = keep_first(WINDOW && position < first_key ? 0 : end_key - position);
            const char* values =
                LATENT ? stage + group * KeyPages::GROUP_BYTES : stage + KEY_BYTES + group * ValuePages::GROUP_BYTES;
            uint2 b[ROW_TILES];
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
                b[tile] = shared.weights[group][tile][lane_id()];
                mma<BF16>(segment.totals[tile], {ONES<BF16>, ONES<BF16>, ONES<BF16>, ONES<BF16>}, b[tile].x, b[tile].y);
            }
            UNROLL for (int own = 0; own < WARP_SPANS; own++) {
                const int span = own * WARPS + warp;
                if (SPANS % WARPS != 0 && span >= SPANS) break;
                for_each_operand<ValuePages, true, 4>(values, 4 * span, keep, [&](int step, const Pair(&a)[4]) {
                    UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
                        mma<BF16>(segment.sums[tile][2 * own + step], a, b[tile].x, b[tile].y);
                });
            }
        }
    }

private:
    using Scores = float[WARP_GROUPS][ROW_TILES][4];

    // Also leaves each row's highest in shared memory.
    DEVICE void find_scores(Scores& scores, const char* stage, int start, int warp) const {
        Shared& shared = shared_memory<Shared>();
        const int lane = lane_id();
        UNROLL for (int group = 0; group < WARP_GROUPS; group++)
            shared.queries.multiply(scores[group], stage + (warp * WARP_GROUPS + group) * KeyPages::GROUP_BYTES);
        const bool sees_all = start >= all_see_from_ && start + TILE_KEYS <= all_see_until_;
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int e = 0; e < 2; e++) {
            float top = minus_infinity();
            UNROLL for (int group = 0; group < WARP_GROUPS; group++) UNROLL for (int run = 0; run < 2; run++) {
                const int key = start + (warp * WARP_GROUPS + group) * GROUP_TOKENS + 8 * run + lane / 4;
                float& score = scores[group][tile][2 * run + e];
                if (!ONLY_SCALED) score = rows_[tile][e].score(score, key);
                if (!sees_all && !rows_[tile][e].sees(key)) score = minus_infinity();
                top = fmaxf(top, score);
            }
            UNROLL for (int distance = 4; distance < 32; distance *= 2) top =
                fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
            if (lane < 4) reinterpret_cast<float*>(&shared.tops[8 * tile + 2 * lane + e])[warp] = top;
        }
    }

    DEVICE void store_weights(const Scores& scores, RowSums& segment, int warp) const {
        Shared& shared = shared_memory<Shared>();
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
            UNROLL for (int e = 0; e < 2; e++) {
                const float4 tops = shared.tops[8 * tile + lane_id() % 4 * 2 + e];
                const float shrink =
                    raise_reference(segment.references[tile][e], fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)));
                segment.totals[tile][e] *= shrink;
                UNROLL for (auto& fragment : segment.sums[tile]) fragment[e] *= shrink, fragment[e + 2] *= shrink;
            }
            UNROLL for (int group = 0; group < WARP_GROUPS; group++) {
                const auto run = [&](int at) {
                    return transpose_matrix(
                        pack<ValuePages::BF16>(weight_of(scores[group][tile][at], segment.references[tile][0]),
                                               weight_of(scores[group][tile][at + 1], segment.references[tile][1])));
                };
                shared.weights[warp * WARP_GROUPS + group][tile][lane_id()] = {run(0), run(2)};
            }
        }
    }

    QueryRow rows_[ROW_TILES][2];
    int all_see_from_, all_see_until_;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attend_in_order(const int* counts, const float* queries, const char* keys, const char* values,
                    const Sequence* sequences, const int* page_table, const float* bias, u64 bias_width,
                    const float* slopes, float* records) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_id(), cache_head = blockIdx.x % CACHE_HEADS;
    if (warp == 0) Barrier::init_for_copies(shared.filled);
    RingCursor<STAGES> ring, refill;

    for (int item = blockIdx.x / CACHE_HEADS;; item += gridDim.x / CACHE_HEADS) {
        const Share share = find_share<false>(sequences, sequence_count(counts), item);
        wait_for_inputs();
        if (share.splits == 0) return;
        let_next_kernel_start();
        const ItemRows rows(share, item, cache_head, {bias, bias_width, slopes});
        const int first_tile = rows.first_key < rows.end_key ? rows.first_key / TILE_KEYS * TILE_KEYS : rows.end_key;

        // A page that no row sees may be gone, so its neighbour stands in.
        const auto fetch = [&](int start) {
            if (warp > 0 || start >= rows.end_key) return;
            Barrier::Run runs[LATENT ? TILE_PAGES : 2 * TILE_PAGES];
            UNROLL for (int i = 0; i < TILE_PAGES; i++) {
                const int position = min(max(start + i * PAGE_TOKENS, rows.first_key), rows.end_key - 1);
                const int page = __ldg(page_table + share.sequence.first_entry + position / PAGE_TOKENS);
                char* to = shared.stages[refill.stage];
                runs[i] = {to + i * KEY_BYTES / TILE_PAGES, keys + KeyPages::group_offset(page, cache_head, 0),
                           KEY_BYTES / TILE_PAGES};
                if constexpr (!LATENT)
                    runs[TILE_PAGES + i] = {to + KEY_BYTES + i * VALUE_BYTES / TILE_PAGES,
                                            values + ValuePages::group_offset(page, cache_head, 0),
                                            VALUE_BYTES / TILE_PAGES};
            }
            shared.filled[refill.stage].warp_copy<!LATENT>(runs);
            refill.advance();
        };
        UNROLL for (int stage = 0; stage < STAGES; stage++) fetch(first_tile + stage * TILE_KEYS);
        shared.queries.load<THREADS>(queries, share.sequence, rows.first_row, cache_head);
        __syncthreads();

        RowSums folded, segment;
        for (int start = first_tile; start < rows.end_key; start += TILE_KEYS, ring.advance()) {
            shared.filled[ring.stage].wait(ring.phase);
            rows.add_tile(segment, shared.stages[ring.stage], start, warp);
            __syncthreads();
            fetch(start + STAGES * TILE_KEYS);
            if ((start + TILE_KEYS) % SEGMENT_KEYS == 0) folded.fold(segment), segment = {};
        }
        folded.fold(segment);
        folded.write(records + record_offset(item, cache_head, 0), rows.last_row - rows.first_row + 1);
    }
}
