// In each lane, the sum of products of unsigned codes of BITS bits, less `zero`, and signed bytes, four at a time.
#pragma once

#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {

#ifdef SKIFF_BYTE_DOT

constexpr bool has_byte_dot = true;

template <int BITS>
struct ByteDot {
    static constexpr int max_quads = 8, zero = 0;
    U32 sum = {};

#ifdef SKIFF_SIGNED_DOT
    SKIFF_INLINE void add(U32 codes, U32 bytes) {
        sum = BITS < 8 ? dot_signed(sum, codes, bytes) : dot_bytes(sum, codes, bytes);
    }
#else
    SKIFF_INLINE void add(U32 codes, U32 bytes) { sum = pin(dot_bytes(sum, codes, bytes)); }
#endif
    SKIFF_INLINE U32 times(U32 multiplier) const { return sum * multiplier; }
    // From one half of a pair of 16-bit factors.
    SKIFF_INLINE static U32 multiplier(U32 pair, int half) { return as<U32>(as<I32>(pair << (16 - 16 * half)) >> 16); }
};

#else

constexpr bool has_byte_dot = false;

// Sums stay in 16 bits for as many quads as the largest products allow. Widening them applies a factor for free.
// Even one pair of products of whole bytes could overflow, so those are centred first.
template <int BITS>
struct ByteDot {
    static constexpr int zero = BITS == 8 ? 128 : 0;
    static constexpr int max_quads = INT16_MAX / (2 * 127 * (BITS == 8 ? zero : (1 << BITS) - 1));
    U16 sum = {};

    SKIFF_INLINE void add(U32 codes, U32 bytes) {
        if constexpr (zero == 0)
            sum = pin(sum + multiply_bytes(codes, bytes));
        else
            sum += multiply_signed_bytes(codes ^ zero * 0x01010101u, bytes);
    }
    SKIFF_INLINE U32 times(U32 multiplier) const { return multiply_pairs(as<U32>(sum), multiplier); }
    SKIFF_INLINE static U32 multiplier(U32 pair, int half) {
        const U32 upper = pair >> 16 * half << 16;
        return upper | upper >> 16;
    }
};

#endif

}  // namespace
}  // namespace skiff::cpu
