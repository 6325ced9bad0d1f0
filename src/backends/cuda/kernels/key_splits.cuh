// How the keys of sequences with few queries are dealt to blocks. Lengths are known only on the device, so each warp
// of attend_split_keys.cu and merge_key_splits.cu works the deal out from the sequence table.
//
// An item is a chunk of a sequence's rows with one split of its keys, for every cache head. About TARGET_ITEMS are
// shared out in proportion to work, so that one long sequence among short ones still fills the GPU. With SEGMENT_KEYS,
// each segment is a split if that makes no more than TARGET_ITEMS, and otherwise no sequence is split.
//
// From the host, beyond attention_rows.cuh: ROW_TILES, TARGET_ITEMS and MIN_SPLIT_KEYS.
#pragma once

#include "attention_rows.cuh"

constexpr int CHUNK_ROWS = 8 * ROW_TILES;

// A split's result for one row: the weighted sum of values, then its reference score and its total weight.
constexpr int RECORD_FLOATS = ValuePages::PADDED_SIZE + 4, REFERENCE_AT = ValuePages::PADDED_SIZE;
DEVICE u64 record_offset(int item, int cache_head, int row) {
    return ((u64(item) * CACHE_HEADS + cache_head) * CHUNK_ROWS + row) * RECORD_FLOATS;
}

struct Share {
    Sequence sequence;
    int splits;  // 0 if nothing was found
    int first_item;
    int first_query_token;  // among the tokens of sequences with few queries
};

// The share that holds item number `wanted`, or with BY_TOKEN the query token of that number.
template <bool BY_TOKEN>
DEVICE Share find_share(const Sequence* sequences, int count, int wanted) {
    const auto chunks_of = [](const Sequence& s) { return s.has_few_queries() ? ceil_div(s.rows(), CHUNK_ROWS) : 0; };
    const auto shares_of = [](const Sequence& s) {
        if constexpr (SEGMENT_KEYS > 0) return max(ceil_div(s.length, SEGMENT_KEYS) - s.first_key(0) / SEGMENT_KEYS, 1);
        return max(ceil_div(s.length - s.first_key(0), MIN_SPLIT_KEYS), 1);
    };
    float work = 0;
    for (int first = 0; first < count; first += 32) {
        const Sequence sequence = lane_sequence(sequences, count, first);
        work += float(chunks_of(sequence)) * shares_of(sequence);
    }
    work = warp_sum(work);

    int items_before = 0, tokens_before = 0;
    for (int first = 0; first < count; first += 32) {
        const Sequence sequence = lane_sequence(sequences, count, first);
        const int shares = shares_of(sequence);
        const int splits = SEGMENT_KEYS > 0 ? (work <= TARGET_ITEMS ? shares : 1)
                                            : min(max(int(float(shares) * TARGET_ITEMS / fmaxf(work, 1)), 1), shares);
        const int items = chunks_of(sequence) * splits, tokens = sequence.has_few_queries() ? sequence.token_count : 0;
        const int end_item = items_before + inclusive_sum_across_lanes(items);
        const int end_token = BY_TOKEN ? tokens_before + inclusive_sum_across_lanes(tokens) : 0;
        const auto of_lane = [](int value, int lane) { return __shfl_sync(ALL_LANES, value, lane); };
        if (const u32 past = __ballot_sync(ALL_LANES, wanted < (BY_TOKEN ? end_token : end_item))) {
            const int lane = __ffs(past) - 1;
            return {from_lane(sequence, lane), of_lane(splits, lane), of_lane(end_item - items, lane),
                    of_lane(end_token - tokens, lane)};
        }
        items_before = of_lane(end_item, 31), tokens_before = of_lane(end_token, 31);
    }
    return {};
}
