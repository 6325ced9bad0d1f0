#pragma once

#include "ptx.cuh"

DEVICE void butterfly(float& a, float& b) {
    const float sum = a + b;
    b = a - b, a = sum;
}

DEVICE void butterfly_across_lanes(float& value, int distance) {
    const float other = __shfl_xor_sync(ALL_LANES, value, distance);
    value = lane_id() & distance ? other - value : other + value;
}

// Two parts of hadamard(), which may come in either order.
template <int COUNT>
DEVICE void butterflies_across_lanes(float (&values)[COUNT]) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) UNROLL for (float& value : values)
        butterfly_across_lanes(value, distance);
}
template <int BLOCK, int COUNT>
DEVICE void scaled_butterflies_within_lanes(float (&values)[COUNT]) {
    UNROLL for (int distance = 1; distance < BLOCK / 32; distance *= 2)
        UNROLL for (int i = 0; i < COUNT; i++) if (!(i & distance)) butterfly(values[i], values[i + distance]);
    UNROLL for (float& value : values) value = __fmul_rn(value, 1 / sqrtf(BLOCK));
}

// The orthonormal Walsh-Hadamard transform of each BLOCK elements, where a lane holds the elements lane + 32 * i.
template <int BLOCK, int COUNT>
DEVICE void hadamard(float (&values)[COUNT]) {
    if constexpr (BLOCK > 0) butterflies_across_lanes(values), scaled_butterflies_within_lanes<BLOCK>(values);
}

// Part `part` of that transform, which has OWN of each lane's elements.
template <int BLOCK, int COUNT, int OWN>
DEVICE void part_of_hadamard(float (&own)[OWN], float (&values)[COUNT], int part) {
    if constexpr (BLOCK > 0) scaled_butterflies_within_lanes<BLOCK>(values);
    UNROLL for (int i = 0; i < COUNT; i++) if (i < OWN || i / OWN == part) own[i % OWN] = values[i];
    if constexpr (BLOCK > 0) butterflies_across_lanes(own);
}
