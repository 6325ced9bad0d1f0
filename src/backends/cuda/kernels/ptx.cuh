// The instructions that the kernels use, under readable names. NVRTC compiles this with no system headers.
//
// The host defines BULK_COPY, DEPENDENT_LAUNCH and WGMMA as 0 or 1. Throughout, g = lane / 4 and t = lane % 4 are
// the coordinates of mma fragments, and a Pair is two 16-bit floats, the first in the low half.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using Pair = u32;

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950409f;
constexpr float LOWEST = -3.0e38f;

__host__ __device__ constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
__host__ __device__ constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the result is the same across the warp.
DEVICE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

template <class T>
DEVICE T& shared_memory() {
    extern __shared__ __align__(1024) char dynamic_shared[];
    return *reinterpret_cast<T*>(dynamic_shared);
}
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// For some of a block's warps. Barrier 0 is __syncthreads().
DEVICE void sync_named(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEVICE void arrive_named(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Arithmetic

template <bool BF16 = false>
DEVICE Pair pack(float first, float second) {
    Pair pair;
    if (BF16)
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    else
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}
DEVICE float widen(Pair pair, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * half)));
    return value;
}
DEVICE Pair repeat(Pair pair, int half) {
    Pair result;
    if (half)
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
    else
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
    return result;
}
DEVICE Pair multiply_pairs(Pair a, Pair b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE Pair subtract_pairs(Pair a, Pair b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE Pair fma_pairs(Pair a, Pair b, Pair c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
// (bits & mask) | fill in one instruction; the compiler would spend two on the two constants.
DEVICE u32 mask_and_fill(u32 bits, u32 mask, u32 fill) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(fill));
    return bits;
}
__host__ __device__ constexpr Pair both(u32 half) { return half * 0x10001u; }
// The f16 1024. An integer below 1024 in its low bits adds to it exactly.
constexpr u32 F16_1024 = 0x6400;

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float warp_sum(float value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

DEVICE int inclusive_sum_across_lanes(int value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_id() >= distance) value += before;
    }
    return value;
}

// Magnitudes compare as their bits do, which also lets NaN win.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

// The power of two that brings a magnitude just under 2^15, where f16 keeps the most range below it.
struct RangeScale {
    float scale, inverse;
    DEVICE explicit RangeScale(u32 largest_magnitude_bits) {
        const u32 exponent = min(max(largest_magnitude_bits >> 23, 40u), 254u);
        scale = __uint_as_float((268 - exponent) << 23);
        inverse = __uint_as_float((exponent - 14) << 23);
    }
};

// Tensor cores

// c[16 x 8] += a[16 x 16] * b[16 x 8]
template <bool BF16 = false>
DEVICE void mma(float* c, const Pair (&a)[4], Pair b0, Pair b1) {
#define MMA(TYPE)                                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (BF16)
        MMA("bf16");
    else
        MMA("f16");
#undef MMA
}

// Loads COUNT 8 x 8 matrices of 16-bit units. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSED, int COUNT>
DEVICE void load_matrices(u32 (&words)[COUNT], u32 row_address) {
#define LOAD_2(MODE)                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" MODE ".shared.b16 {%0, %1}, [%2];" \
                 : "=r"(words[0]), "=r"(words[1])                                   \
                 : "r"(row_address)                                                 \
                 : "memory")
#define LOAD_4(MODE)                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
                 : "r"(row_address)                                                         \
                 : "memory")
    if constexpr (COUNT == 2 && TRANSPOSED) LOAD_2(".trans");
    if constexpr (COUNT == 2 && !TRANSPOSED) LOAD_2("");
    if constexpr (COUNT == 4 && TRANSPOSED) LOAD_4(".trans");
    if constexpr (COUNT == 4 && !TRANSPOSED) LOAD_4("");
#undef LOAD_2
#undef LOAD_4
}

DEVICE Pair transpose_matrix(Pair pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Dependent launch. A kernel may start while those before it still run. Until wait_for_inputs() it reads only what
// no kernel of the plan writes, and writes nothing. Every block must wait before it ends: that is what makes the
// next kernel's wait cover all earlier ones.

DEVICE void let_next_kernel_start() {
#if DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void wait_for_inputs() {
#if DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// L2 is coherent, so these are safe before wait_for_inputs() whatever the address.
DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void prefetch_bytes(const void* address, u32 bytes) {
#if BULK_COPY
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}
