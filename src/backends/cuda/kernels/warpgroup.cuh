// Products of a warpgroup: each of four warps holds 16 rows of the result. They are wgmma on Hopper, where the host
// prints wgmma_from_registers() and wgmma_from_shared() for the sizes in use, and the same work with mma elsewhere.
// Sums are [N / 8][4] mma fragments either way.
#pragma once

#include "async_copy.cuh"

// 16 steps of the summed axis of a matrix in shared memory, made of 8 x 8 cores of 128 bytes.
struct CoreMatrices {
    u32 address;
    u32 depth_stride;  // between the two cores along the summed axis
    u32 outer_stride;  // between cores along the other one

    DEVICE u64 descriptor() const { return (address / 16 + (depth_stride / 16 << 16)) | u64(outer_stride / 16) << 32; }
    DEVICE u32 row_address(int outer, int depth, int row) const {
        return address + outer * outer_stride + depth * depth_stride + row * 16;
    }
};

// Step `step` of rows of 64 values, whose 16-byte pieces are exchanged by row % 8. The rows start at a multiple of
// 1024.
struct SwizzledRows {
    u32 address;
    int step;

    DEVICE u64 descriptor() const {
        return (address / 16 + (2 * step + (1 << 16))) | u64(1024 >> 4) << 32 | 1ull << 62;
    }
    DEVICE u32 row_address(int outer, int depth, int row) const {
        return address + outer * 1024 + row * 128 + ((2 * step + depth) ^ row) * 16;
    }
};

// Products between these two calls may run in the background. Their registers are off limits until wait_for_products().
DEVICE void begin_products() {
#if WGMMA
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}
DEVICE void commit_products() {
#if WGMMA
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}
// Waits for all but the latest PENDING commits.
template <int PENDING>
DEVICE void wait_for_products() {
#if WGMMA
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#endif
}
// Keeps the compiler from moving the registers' ordinary uses across this point.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
#if WGMMA
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
#endif
}
template <int COUNT>
DEVICE void pin(Pair (&values)[COUNT]) {
#if WGMMA
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(values[i])::"memory");
#endif
}

// TRANSPOSED: the rows of b's cores run along the summed axis.
template <bool BF16, bool TRANSPOSED, int COUNT, class Operand>
DEVICE void multiply_with_mma(float (&sums)[COUNT], const Pair (&a)[4], const Operand& b) {
    const int lane = lane_id();
    UNROLL for (int outer = 0; outer < COUNT / 4; outer += 2) {
        Pair words[4];
        load_matrices<TRANSPOSED>(words, b.row_address(outer + lane / 16, lane / 8 % 2, lane % 8));
        mma<BF16>(sums + 4 * outer, a, words[0], words[1]);
        mma<BF16>(sums + 4 * outer + 4, a, words[2], words[3]);
    }
}

template <bool BF16, bool TRANSPOSED, int COUNT, class Operand>
DEVICE void multiply_add(float (&sums)[COUNT], const Pair (&a)[4], const Operand& b) {
#if WGMMA
    wgmma_from_registers(sums, a, b.descriptor());
#else
    multiply_with_mma<BF16, TRANSPOSED>(sums, a, b);
#endif
}

// `a` has the warpgroup's 64 rows. Without `accumulate` the sums start from zero.
template <bool BF16, int COUNT>
DEVICE void multiply_shared(float (&sums)[COUNT], const CoreMatrices& a, const CoreMatrices& b, bool accumulate) {
#if WGMMA
    wgmma_from_shared(sums, a.descriptor(), b.descriptor(), accumulate);
#else
    const int lane = lane_id();
    Pair rows[4];
    load_matrices<false>(rows, a.row_address(threadIdx.x / 32 % 4 * 2 + lane / 8 % 2, lane / 16, lane % 8));
    if (!accumulate) UNROLL for (int i = 0; i < COUNT; i++) sums[i] = 0;
    multiply_with_mma<BF16, false>(sums, rows, b);
#endif
}
