// In each lane, the sum of products of unsigned codes of BITS bits and signed bytes, four at a time.
#pragma once

#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {

#ifdef SKIFF_BYTE_DOT

constexpr bool has_byte_dot = true;

template <int BITS>
struct ByteDot {
    static constexpr int max_quads = 8, registers = 1;
    U32 sum = {};

#ifdef SKIFF_SIGNED_DOT
    SKIFF_INLINE void add(U32 codes, U32 bytes) {
        sum = BITS < 8 ? dot_signed(sum, codes, bytes) : dot_bytes(sum, codes, bytes);
    }
#else
    SKIFF_INLINE void add(U32 codes, U32 bytes) { sum = pin(dot_bytes(sum, codes, bytes)); }
#endif
    SKIFF_INLINE U32 total() const { return sum; }
    SKIFF_INLINE U32 times(U32 multiplier) const { return sum * multiplier; }
    SKIFF_INLINE static U32 multiplier(U32 factor) { return factor; }
};

#else

constexpr bool has_byte_dot = false;

// Sums stay in 16 bits for as many quads as the largest products allow. Widening them applies a factor for free.
template <int BITS>
struct ByteDot {
    static constexpr int max_quads = INT16_MAX / (2 * 127 * ((1 << BITS) - 1)), registers = 1;
    U16 sum = {};

    SKIFF_INLINE void add(U32 codes, U32 bytes) { sum = pin(sum + multiply_bytes(codes, bytes)); }
    SKIFF_INLINE U32 total() const { return times(multiplier(U32{} + 1)); }
    SKIFF_INLINE U32 times(U32 multiplier) const { return multiply_pairs(as<U32>(sum), multiplier); }
    SKIFF_INLINE static U32 multiplier(U32 factor) { return factor << 16 | (factor & 0xffff); }
};

// Even one pair of products of whole bytes can overflow, so each nibble has its own sum.
template <>
struct ByteDot<8> {
    static constexpr int max_quads = ByteDot<4>::max_quads, registers = 2;
    ByteDot<4> low, high;

    SKIFF_INLINE void add(U32 codes, U32 bytes) {
        low.add(codes & BitPlanes::mask(4), bytes);
        high.add(codes >> 4 & BitPlanes::mask(4), bytes);
    }
    SKIFF_INLINE U32 total() const { return low.total() + high.times(high.multiplier(U32{} + 16)); }
    // For factors of at most 12 bits.
    SKIFF_INLINE U32 times(U32 multiplier) const {
        return low.times(multiplier) + high.times(as<U32>(as<U16>(multiplier) << 4));
    }
    SKIFF_INLINE static U32 multiplier(U32 factor) { return ByteDot<4>::multiplier(factor); }
};

#endif

}  // namespace
}  // namespace skiff::cpu
