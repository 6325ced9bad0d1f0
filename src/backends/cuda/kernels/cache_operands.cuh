// Stored keys and values in shared memory, and queries, as operands of mma with the keys on its wide side.
#pragma once

#include "attention_rows.cuh"

// Calls use(step, a) with the A operand of each 16 elements of a group: [key][element] for keys, and with TRANSPOSED
// [element][key] for values. It takes up to OCTETS octets from `first`, a multiple of four. `keep` masks this lane's
// keys 2t, 2t + 1 and 2t + 8, 2t + 9, because a weight of zero would not hide a NaN in an unused slot.
template <class Pages, bool TRANSPOSED, int OCTETS = Pages::OCTETS, class Use>
DEVICE void for_each_operand(const char* group, int first, uint2 keep, Use use) {
    const int lane = lane_id(), g = lane / 4;
    const u32 rows = shared_address(group) + Pages::piece_offset(lane % 16, first / Pages::PIECE_OCTETS);
    u32 units[2];
    Pair scales[2] = {}, a[4];
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        if (Pages::OCTETS % OCTETS != 0 && first + octet >= Pages::OCTETS) break;
        if (Pages::QUANTIZED && octet % 4 == 0) {
            const uint2 four = *reinterpret_cast<const uint2*>(
                group + Pages::scale_offset(TRANSPOSED ? lane % 4 * 2 : g / 2 * 2, first / 4 + octet / 4));
            const u32 own = g % 2 ? 0x3232 : 0x1010;
            scales[0] = TRANSPOSED ? four.x & keep.x : __byte_perm(four.x, 0, own);
            scales[1] = TRANSPOSED ? four.y & keep.y : __byte_perm(four.y, 0, own);
        }
        if (octet % Pages::PIECE_OCTETS == 0) {
            load_matrices<TRANSPOSED>(units, rows + octet / Pages::PIECE_OCTETS * 128);
            if (TRANSPOSED && !Pages::QUANTIZED) units[0] &= keep.x, units[1] &= keep.y;
        }
        UNROLL for (int run = 0; run < 2; run++) a[TRANSPOSED ? 2 * run + octet % 2 : octet % 2 * 2 + run] =
            Pages::values(units[run], octet % Pages::PIECE_OCTETS, scales[run]);
        if (octet % 2) use(octet / 2, a);
    }
}

// The `keep` for a group of which so many keys are stored.
DEVICE uint2 keep_first(int stored_keys) {
    const auto keep = [&](int key) { return stored_keys > key + 1 ? ~0u : stored_keys > key ? 0xffffu : 0; };
    return {keep(lane_id() % 4 * 2), keep(lane_id() % 4 * 2 + 8)};
}

// B operands of TILES tiles of eight rows, in shared memory.
template <int TILES>
struct QueryOperands {
    static constexpr int STEPS = KeyPages::OCTETS / 2;
    uint2 steps[STEPS][TILES][32];

    template <int THREADS>
    DEVICE void load(const float* queries, const Sequence& sequence, int first_row, int cache_head) {
        constexpr int OPERANDS = STEPS * TILES * 32, EACH = ceil_div(OPERANDS, THREADS);
        UNROLL for (int i = 0; i < EACH; i++) {
            const int operand = i * THREADS + threadIdx.x, lane = operand % 32;
            const int row = min(first_row + operand / 32 % TILES * 8 + lane / 4, sequence.rows() - 1);
            const float* query = queries + sequence.query(row, cache_head) * KeyPages::HEAD_SIZE;
            const auto at = [&](int element) { return element < KeyPages::HEAD_SIZE ? __ldcg(query + element) : 0; };
            const int element = operand / (32 * TILES) * 16 + lane % 4 * 2;
            const uint2 b = {pack<KeyPages::BF16>(at(element), at(element + 1)),
                             pack<KeyPages::BF16>(at(element + 8), at(element + 9))};
            if (operand < OPERANDS) (&steps[0][0][0])[operand] = b;
        }
    }

    // Adds the products with a group of keys. Element e belongs to key g + e / 2 * 8 and row 2t + e % 2 of its tile.
    DEVICE void multiply(float (&products)[TILES][4], const char* keys) const {
        for_each_operand<KeyPages, false>(keys, 0, {}, [&](int step, const Pair(&a)[4]) {
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                const uint2 b = steps[step][tile][lane_id()];
                mma<KeyPages::BF16>(products[tile], a, b.x, b.y);
            }
        });
    }
};
