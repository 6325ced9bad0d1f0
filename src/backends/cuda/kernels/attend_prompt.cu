// Attention for many queries. A block takes 128 rows of one sequence and cache head.
//
// One warpgroup unpacks tiles of keys and values from the cache into shared memory, so there is no unpacked copy in
// global memory at any depth. Two more take 64 rows each. They use the tensor cores in turn, and each does its softmax
// while the other one's products, and its own product with the previous values, run.
//
// With SEGMENT_KEYS it follows ordered_softmax.cuh, and the folded sums wait in global memory.
//
// From the host, beyond attention_rows.cuh: TILE_KEYS and STAGES.
#include "attention_rows.cuh"
#include "hadamard.cuh"
#include "ordered_softmax.cuh"
#include "warpgroup.cuh"

constexpr int GROUP_THREADS = 128, THREADS = 3 * GROUP_THREADS, BLOCK_ROWS = 128, ROW_WARPS = 8;
constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS;

// Unpacked rows as CoreMatrices: [run of 8 rows][octet][row][8 elements]. Floats are cached in just this order.
template <class Pages, int ROWS>
struct Unpacked {
    static constexpr int RUN_BYTES = Pages::OCTETS * 128;
    uint4 octets[ROWS / 8][Pages::OCTETS][8];
};

template <class Pages>
struct TileRing {
    Unpacked<Pages, TILE_KEYS> tiles[STAGES];
    Barrier filled[STAGES], used[STAGES];
    char padding[128 - 2 * STAGES * sizeof(Barrier)];
};

struct Shared {
    Unpacked<KeyPages, BLOCK_ROWS> queries;
    TileRing<KeyPages> keys;
    TileRing<ValuePages> values;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

struct BlockWork {
    Sequence sequence;  // without tokens if the block has no work
    int first_row, last_row, cache_head, first_key, end_key;

    DEVICE int first_tile() const { return SEGMENT_KEYS > 0 ? first_key / TILE_KEYS * TILE_KEYS : first_key; }
};

// The last rows see the most keys, so they go first.
DEVICE BlockWork find_work(const Sequence* sequences, int count) {
    int wanted = blockIdx.x / CACHE_HEADS;
    for (int first = 0; first < count; first += 32) {
        const Sequence own = lane_sequence(sequences, count, first);
        const int end = inclusive_sum_across_lanes(own.has_few_queries() ? 0 : ceil_div(own.rows(), BLOCK_ROWS));
        if (const u32 past = __ballot_sync(ALL_LANES, wanted < end)) {
            const int lane = __ffs(past) - 1;
            const Sequence sequence = from_lane(own, lane);
            const int first_row = (__shfl_sync(ALL_LANES, end, lane) - 1 - wanted) * BLOCK_ROWS;
            const int last_row = min(first_row + BLOCK_ROWS, sequence.rows()) - 1;
            return {sequence,
                    first_row,
                    last_row,
                    int(blockIdx.x % CACHE_HEADS),
                    sequence.first_key(first_row) / PAGE_TOKENS * PAGE_TOKENS,
                    sequence.end_key(last_row)};
        }
        wanted -= __shfl_sync(ALL_LANES, end, 31);
    }
    return {};
}

// Moves tiles from the cache into a ring. Keys outside the block's become zeros, whatever their slots hold.
template <class Pages>
class Unpacker {
public:
    DEVICE Unpacker(const char* cache, const int* page_table, const BlockWork& work)
        : cache_(cache),
          pages_(page_table + work.sequence.first_entry),
          head_(work.cache_head),
          first_key_(SEGMENT_KEYS > 0 && WINDOW ? work.first_key : 0),
          end_key_(work.end_key) {}

    // Starts reading the tile that deliver() will get next.
    DEVICE void request(int start) {
        if (Pages::QUANTIZED) UNROLL for (int i = 0; i < EACH; i++) load(start, i, pieces_[i], scales_[i]);
    }

    DEVICE void deliver(int start, TileRing<Pages>& ring, const RingCursor<STAGES>& cursor) {
        auto& tile = ring.tiles[cursor.stage];
        Barrier& filled = ring.filled[cursor.stage];
        ring.used[cursor.stage].wait(cursor.phase ^ 1);
#if BULK_COPY
        if (!Pages::QUANTIZED && Pages::WHOLE && start >= first_key_ && start + TILE_KEYS <= end_key_) {
            if (threadIdx.x > 0) return filled.arrive();
            filled.arrive_expecting(sizeof tile);
            UNROLL for (int page = 0; page < TILE_PAGES; page++) filled.bulk_copy<false>(
                tile.octets[page * PAGE_TOKENS / 8], group_of(start + page * PAGE_TOKENS), sizeof tile / TILE_PAGES);
            return;
        }
#endif
        UNROLL for (int i = 0; i < EACH; i++) {
            const int own = Pages::QUANTIZED ? i : i % KEPT;
            if (!Pages::QUANTIZED && own == 0)
                UNROLL for (int j = 0; j < KEPT; j++) load(start, i + j, pieces_[j], scales_[j]);
            if (key_of(i) >= TILE_KEYS) continue;
            const uint4 units = pieces_[own];
            const Pair scale = repeat(scales_[own], 0);
            UNROLL for (int field = 0; field < Pages::PIECE_OCTETS; field++)
                tile.octets[key_of(i) / 8][piece_of(i) * Pages::PIECE_OCTETS + field][threadIdx.x % 8] = {
                Pages::values(units.x, field, scale), Pages::values(units.y, field, scale),
                Pages::values(units.z, field, scale), Pages::values(units.w, field, scale)};
        }
        fence_for_async_units();
        filled.arrive();
    }

private:
    // Thread i of 128 has key i % TILE_KEYS, and an equal share of its pieces.
    static constexpr int SHARERS = GROUP_THREADS / TILE_KEYS, EACH = ceil_div(Pages::PIECES, SHARERS);
    static constexpr int KEPT = Pages::QUANTIZED || EACH < 8 ? EACH : 8;
    static DEVICE int piece_of(int i) { return i * SHARERS + (SHARERS > 1 ? threadIdx.x / TILE_KEYS : 0); }
    // Past the tile when there is no such piece.
    static DEVICE int key_of(int i) { return piece_of(i) < Pages::PIECES ? threadIdx.x % TILE_KEYS : TILE_KEYS; }

    DEVICE const char* group_of(int key) const {
        return cache_ + Pages::group_offset(__ldg(pages_ + u32(key) / PAGE_TOKENS), head_, key);
    }
    DEVICE void load(int start, int i, uint4& piece, u32& scale) const {
        const int key = start + threadIdx.x % TILE_KEYS, token = threadIdx.x % GROUP_TOKENS;
        const char* group = group_of(max(min(key, end_key_ - 1), first_key_));
        piece = {}, scale = 0;
        if (u32(key) < u32(first_key_) || key >= end_key_ || key_of(i) >= TILE_KEYS) return;
        piece = __ldcg(reinterpret_cast<const uint4*>(group + Pages::piece_offset(token, piece_of(i))));
        if (Pages::QUANTIZED)
            scale = __ldcg(reinterpret_cast<const u16*>(
                group + Pages::scale_offset(token, piece_of(i) * Pages::PIECE_OCTETS / 4)));
    }

    const char* cache_;
    const int* pages_;
    int head_, first_key_, end_key_;
    uint4 pieces_[KEPT];
    u32 scales_[KEPT];
};

DEVICE void unpack_tiles(const BlockWork& work, const char* keys, const char* values, const int* page_table) {
    if (work.first_key >= work.end_key) return;
    Shared& shared = shared_memory<Shared>();
    Unpacker<KeyPages> key_unpacker(keys, page_table, work);
    Unpacker<ValuePages> value_unpacker(values, page_table, work);
    key_unpacker.request(work.first_tile()), value_unpacker.request(work.first_tile());
    RingCursor<STAGES> cursor;
    for (int start = work.first_tile(); start < work.end_key; start += TILE_KEYS, cursor.advance()) {
        key_unpacker.deliver(start, shared.keys, cursor);
        key_unpacker.request(start + TILE_KEYS);
        value_unpacker.deliver(start, shared.values, cursor);
        value_unpacker.request(start + TILE_KEYS);
    }
}

// Named barriers.
enum { FIRST_TURN = 1, QUERIES_STORED = 3 };
DEVICE void wait_for_turn(int half) {
    if (WGMMA) sync_named(FIRST_TURN + half, 2 * GROUP_THREADS);
}
DEVICE void pass_turn(int half) {
    if (WGMMA) arrive_named(FIRST_TURN + 1 - half, 2 * GROUP_THREADS);
}

// One warp's 16 rows. Element e of fragment j of scores or sums belongs to row g + e / 2 * 8, column 8j + 2t + e % 2.
class PromptRows {
public:
    DEVICE PromptRows(const BlockWork& work, int warp, const ScoreTerms& terms)
        : work_(work), warp_(warp), first_row_(work.first_row + 16 * warp) {
        UNROLL for (int r = 0; r < 2; r++) rows_[r].load(work.sequence, first_row_ + lane_id() / 4 + 8 * r,
                                                         work.cache_head, terms);
        all_see_from_ = work.sequence.first_key(min(first_row_ + 15, work.last_row));
        all_see_until_ = work.sequence.end_key(min(first_row_, work.last_row));
    }

    DEVICE void store_queries(const float* queries) const {
        constexpr int SIZE = KeyPages::HEAD_SIZE;
        const int g = lane_id() / 4, t = lane_id() % 4;
        UNROLL for (int r = 0; r < 2; r++) {
            const float* query =
                queries + work_.sequence.query(min(first_row_ + g + 8 * r, work_.last_row), work_.cache_head) * SIZE;
            float2 pairs[KeyPages::OCTETS];
            UNROLL for (int octet = 0; octet < KeyPages::OCTETS; octet++) {
                const int element = 8 * octet + 2 * t;
                if (SIZE % 2 == 0)
                    pairs[octet] = element < SIZE ? __ldcg(reinterpret_cast<const float2*>(query + element)) : float2{};
                else
                    pairs[octet] = {element < SIZE ? __ldcg(query + element) : 0,
                                    element + 1 < SIZE ? __ldcg(query + element + 1) : 0};
            }
            UNROLL for (int octet = 0; octet < KeyPages::OCTETS; octet++) reinterpret_cast<Pair*>(
                &shared_memory<Shared>().queries.octets[2 * warp_ + r][octet][g])[t] =
                pack<KeyPages::BF16>(pairs[octet].x, pairs[octet].y);
        }
        fence_for_async_units();
        sync_named(QUERIES_STORED + warp_ / 4, GROUP_THREADS);
    }

    DEVICE void start_scores(const Unpacked<KeyPages, TILE_KEYS>& keys) {
        const u32 queries = shared_address(shared_memory<Shared>().queries.octets[warp_ / 4 * 8]);
        pin(scores_);
        begin_products();
        UNROLL for (u32 step = 0; step < KeyPages::OCTETS / 2; step++)
            multiply_shared<KeyPages::BF16>(scores_, {queries + 256 * step, 128, keys.RUN_BYTES},
                                            {shared_address(&keys) + 256 * step, 128, keys.RUN_BYTES}, step > 0);
        commit_products();
    }

    DEVICE void start_weighted_sum(const Unpacked<ValuePages, TILE_KEYS>& values) {
        pin(sums_);
        UNROLL for (int step = 0; step < TILE_KEYS / 16; step++) pin(weights_[step]);
        begin_products();
        UNROLL for (int step = 0; step < TILE_KEYS / 16; step++) multiply_add<ValuePages::BF16, true>(
            sums_, weights_[step], CoreMatrices{shared_address(values.octets[2 * step]), values.RUN_BYTES, 128});
        commit_products();
    }

    // Turns the products of the keys from `start` on into weights, in place.
    DEVICE void weigh(int start) {
        pin(scores_);
        const auto key_of = [&](int i) { return start + i / 4 * 8 + lane_id() % 4 * 2 + i % 2; };
        if (!ONLY_SCALED)
            UNROLL for (int i = 0; i < SCORES; i++) scores_[i] = rows_[i / 2 % 2].score(scores_[i], key_of(i));
        if (start < all_see_from_ || start + TILE_KEYS > all_see_until_)
            UNROLL for (int i = 0; i < SCORES; i++) if (!rows_[i / 2 % 2].sees(key_of(i))) scores_[i] =
                minus_infinity();

        UNROLL for (int r = 0; r < 2; r++) {
            float tops[2] = {scores_[2 * r], scores_[2 * r + 1]};
            UNROLL for (int i = 4; i < SCORES; i += 4) UNROLL for (int e = 0; e < 2; e++) tops[e] =
                fmaxf(tops[e], scores_[i + 2 * r + e]);
            float top = fmaxf(tops[0], tops[1]);
            UNROLL for (int distance = 1; distance < 4; distance *= 2) top =
                fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
            shrinks_[r] = raise_reference(references_[r], top);
        }
        float totals[4] = {};
        UNROLL for (int i = 0; i < SCORES; i++) {
            scores_[i] = weight_of(scores_[i], references_[i / 2 % 2]);
            totals[i % 4] += scores_[i];
        }
        UNROLL for (int r = 0; r < 2; r++) totals_[r] =
            totals_[r] * shrinks_[r] + (SEGMENT_KEYS > 0 ? -0.0f : totals[2 * r] + totals[2 * r + 1]);
        pin(scores_);
    }

    // Once the previous weighted sum has ended.
    DEVICE void take_weights() {
        pin(sums_);
        if (__any_sync(ALL_LANES, shrinks_[0] != 1 || shrinks_[1] != 1))
            UNROLL for (int i = 0; i < SUMS; i++) sums_[i] *= shrinks_[i / 2 % 2];
        UNROLL for (int i = 0; i < SCORES; i += 2) weights_[i / 8][i / 2 % 4] =
            pack<ValuePages::BF16>(scores_[i], scores_[i + 1]);
        if (SEGMENT_KEYS > 0) {
            float totals[4] = {totals_[0], 0, totals_[1], 0};
            UNROLL for (const auto& step : weights_)
                mma<ValuePages::BF16>(totals, step, ONES<ValuePages::BF16>, ONES<ValuePages::BF16>);
            totals_[0] = totals[0], totals_[1] = totals[2];
        }
    }

    // Folds the segment into those before it, which lie in `parked`. Unless it is the last, the result goes there too.
    DEVICE void end_segment(float4* parked, bool is_first, bool is_last) {
        constexpr int STRIDE = 32 * ROW_WARPS;
        pin(sums_);
        if (!is_first) {
            float4 rows = __ldcg(parked + SUMS / 4 * STRIDE);
            const Fold folds[2] = {{rows.x, references_[0]}, {rows.y, references_[1]}};
            references_[0] = rows.x, references_[1] = rows.y;
            totals_[0] = folds[0](rows.z, totals_[0]), totals_[1] = folds[1](rows.w, totals_[1]);
            UNROLL for (int i = 0; i < SUMS; i += 4) {
                const float4 v = __ldcg(parked + i / 4 * STRIDE);
                const float earlier[4] = {v.x, v.y, v.z, v.w};
                UNROLL for (int e = 0; e < 4; e++) sums_[i + e] = folds[e / 2](earlier[e], sums_[i + e]);
            }
        }
        if (is_last) return;
        UNROLL for (int i = 0; i < SUMS; i += 4)
            __stcg(parked + i / 4 * STRIDE, {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]});
        __stcg(parked + SUMS / 4 * STRIDE, {references_[0], references_[1], totals_[0], totals_[1]});
        UNROLL for (float& sum : sums_) sum = 0;
        UNROLL for (int r = 0; r < 2; r++) references_[r] = LOWEST, totals_[r] = 0;
    }

    DEVICE void write(float* y, const float* sinks) {
        pin(sums_);
        rotate_back();
        UNROLL for (int r = 0; r < 2; r++) {
            float total = totals_[r];
            UNROLL for (int distance = 1; SEGMENT_KEYS == 0 && distance < 4; distance *= 2) total +=
                __shfl_xor_sync(ALL_LANES, total, distance);
            const int row = first_row_ + lane_id() / 4 + 8 * r;
            if (row > work_.last_row) continue;
            const u64 query = work_.sequence.query(row, work_.cache_head);
            const float factor = normalizer(references_[r], total, sinks, query % HEADS);
            UNROLL for (int j = 0; j < SUMS / 4; j++) {
                const int i = 4 * j + 2 * r, element = 8 * j + lane_id() % 4 * 2;
                float* to = y + query * OUTPUT_SIZE + element;
                if (8 * j + 8 > OUTPUT_SIZE && element >= OUTPUT_SIZE) continue;
                if (OUTPUT_SIZE % 2 == 0) {
                    *reinterpret_cast<float2*>(to) = {sums_[i] * factor, sums_[i + 1] * factor};
                } else {
                    to[0] = sums_[i] * factor;
                    if (element + 1 < OUTPUT_SIZE) to[1] = sums_[i + 1] * factor;
                }
            }
        }
    }

private:
    static constexpr int SCORES = TILE_KEYS / 2, SUMS = ValuePages::PADDED_SIZE / 2;

    // The Walsh-Hadamard transform, in the order of hadamard(). A column's bit 0 is e, bits 1 and 2 are t, and the rest
    // j.
    DEVICE void rotate_back() {
        if constexpr (ROTATION > 0) {
            UNROLL for (int i = 0; i < SUMS; i += 2) butterfly(sums_[i], sums_[i + 1]);
            UNROLL for (int i = 0; i < SUMS; i++) butterfly_across_lanes(sums_[i], 1),
                butterfly_across_lanes(sums_[i], 2);
            UNROLL for (int distance = 4; distance < ROTATION / 2; distance *= 2)
                UNROLL for (int i = 0; i < SUMS; i++) if (!(i & distance)) butterfly(sums_[i], sums_[i + distance]);
            UNROLL for (float& sum : sums_) sum *= 1 / sqrtf(ROTATION);
        }
    }

    const BlockWork& work_;
    int warp_, first_row_, all_see_from_, all_see_until_;
    QueryRow rows_[2];
    float scores_[SCORES] = {}, sums_[SUMS] = {};
    Pair weights_[TILE_KEYS / 16][4];
    float references_[2] = {LOWEST, LOWEST}, totals_[2] = {}, shrinks_[2];
};

DEVICE void attend_rows(const BlockWork& work, int warp, const float* queries, const ScoreTerms& terms,
                        const float* sinks, float* y, float4* parked) {
    Shared& shared = shared_memory<Shared>();
    PromptRows rows(work, warp, terms);
    const int half = warp / 4;
    const auto release = [](Barrier& used) {
        __syncwarp();
        if (lane_id() == 0) used.arrive();
    };
    if (work.first_key < work.end_key) {
        rows.store_queries(queries);
        if (half == 1) pass_turn(half);
        RingCursor<STAGES> key_cursor, value_cursor;
        const auto start_scores = [&] {
            shared.keys.filled[key_cursor.stage].wait(key_cursor.phase);
            wait_for_turn(half);
            rows.start_scores(shared.keys.tiles[key_cursor.stage]);
        };
        const auto start_weighted_sum = [&] {
            shared.values.filled[value_cursor.stage].wait(value_cursor.phase);
            rows.start_weighted_sum(shared.values.tiles[value_cursor.stage]);
        };

        const auto attend = [&](int first, int end) {
            start_scores();
            pass_turn(half);
            wait_for_products<0>();
            release(shared.keys.used[key_cursor.stage]), key_cursor.advance();
            rows.weigh(first);
            rows.take_weights();
            for (int start = first + TILE_KEYS; start < end; start += TILE_KEYS) {
                start_scores();
                start_weighted_sum();
                pass_turn(half);
                wait_for_products<1>();
                release(shared.keys.used[key_cursor.stage]), key_cursor.advance();
                rows.weigh(start);
                wait_for_products<0>();
                release(shared.values.used[value_cursor.stage]), value_cursor.advance();
                rows.take_weights();
            }
            start_weighted_sum();
            wait_for_products<0>();
            release(shared.values.used[value_cursor.stage]), value_cursor.advance();
        };

        if constexpr (SEGMENT_KEYS > 0) {
            parked += (u64(blockIdx.x) * (ValuePages::OCTETS + 1) * ROW_WARPS + warp) * 32 + lane_id();
            for (int first = work.first_tile(), end; first < work.end_key; first = end) {
                end = min(round_up(first + 1, SEGMENT_KEYS), work.end_key);
                attend(first, end);
                rows.end_segment(parked, first == work.first_tile(), end == work.end_key);
            }
        } else {
            attend(work.first_key, work.end_key);
        }
        if (half == 0) wait_for_turn(half);  // takes the turn that the other half passed last
    }
    rows.write(y, sinks);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attend_prompt(const int* counts, const float* queries, const char* keys, const char* values,
                  const Sequence* sequences, const int* page_table, const float* bias, u64 bias_width,
                  const float* slopes, const float* sinks, float* y, float4* parked) {
    Shared& shared = shared_memory<Shared>();
    const BlockWork work = find_work(sequences, sequence_count(counts));
    if (threadIdx.x == 0) {
        UNROLL for (int stage = 0; stage < STAGES; stage++) {
            shared.keys.filled[stage].init(GROUP_THREADS), shared.values.filled[stage].init(GROUP_THREADS);
            shared.keys.used[stage].init(ROW_WARPS), shared.values.used[stage].init(ROW_WARPS);
        }
        fence_for_async_units();
    }
    __syncthreads();
    wait_for_inputs();
    let_next_kernel_start();
    if (work.sequence.token_count == 0) return;

    // On Hopper the unpacking warpgroup hands registers to the others.
    const int warp = warp_id();
    if (warp < 4) {
#if WGMMA
        asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
#endif
        unpack_tiles(work, keys, values, page_table);
    } else {
#if WGMMA
        asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
#endif
        attend_rows(work, warp - 4, queries, {bias, bias_width, slopes}, sinks, y, parked);
    }
}
