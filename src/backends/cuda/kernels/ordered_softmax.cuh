// The arithmetic of attention whose results must not depend on the batch. Every kernel takes the same steps for a row:
//
// - Its keys fall into segments of SEGMENT_KEYS, and those into tiles of TILE_KEYS, both counted from position 0.
// - A segment starts afresh and takes its tiles in order, with one reference for each.
// - The tensor cores add up values, and the rounded weights too, 16 keys at a time and in order.
// - Segments are folded in order.
//
// Keys that a row does not see add exact zeros, so it does not matter how many of them a kernel takes.
#pragma once

#include "attention_rows.cuh"

template <bool BF16>
constexpr Pair ONES = both(BF16 ? 0x3f80 : 0x3c00);

// Moves `reference` to cover one more segment, and then joins its sums to those before it.
class Fold {
public:
    DEVICE Fold(float& reference, float of_segment) {
        const float top = fmaxf(reference, of_segment);
        earlier_weight_ = fast_exp2(reference - top), weight_ = fast_exp2(of_segment - top);
        reference = top;
    }
    DEVICE float operator()(float earlier, float sum) const {
        return __fmaf_rn(earlier, earlier_weight_, __fmul_rn(sum, weight_));
    }

private:
    float earlier_weight_, weight_;
};
