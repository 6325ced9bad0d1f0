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

// The orthonormal Walsh-Hadamard transform of each BLOCK elements, where a lane holds the elements lane + 32 * i.
template <int BLOCK, int COUNT>
DEVICE void hadamard(float (&values)[COUNT]) {
    if constexpr (BLOCK > 0) {
        UNROLL for (int distance = 1; distance < 32; distance *= 2) UNROLL for (float& value : values)
            butterfly_across_lanes(value, distance);
        UNROLL for (int distance = 1; distance < BLOCK / 32; distance *= 2)
            UNROLL for (int i = 0; i < COUNT; i++) if (!(i & distance)) butterfly(values[i], values[i + distance]);
        UNROLL for (float& value : values) value *= 1 / sqrtf(BLOCK);
    }
}
