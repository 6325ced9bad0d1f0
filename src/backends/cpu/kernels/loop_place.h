// An offset in a block that grows with a loop's counter: start + step * turn.
//
// Once the loop's body is unrolled, `start` and `step` are constants, and so are most remainders and the shifts that
// follow from them. A compiler does not find that in plain integers, since their sums might wrap.
#pragma once

#include "backends/cpu/simd/vector.h"

namespace skiff::cpu {
namespace {

struct LoopPlace {
    uint32_t start, step;
    size_t turn;

    // NOLINTNEXTLINE(google-explicit-constructor): accessors mix places with literals
    SKIFF_INLINE LoopPlace(uint32_t first, uint32_t stride = 0, size_t counter = 0)
        : start(first), step(stride), turn(counter) {}
    SKIFF_INLINE size_t value() const { return start + step * turn; }
};

// Both count the same turns, unless one has no step.
SKIFF_INLINE LoopPlace operator+(LoopPlace a, LoopPlace b) {
    return {a.start + b.start, a.step + b.step, a.turn | b.turn};
}
SKIFF_INLINE LoopPlace operator-(LoopPlace a, uint32_t b) { return static_cast<uint32_t>(a.value() - b); }
SKIFF_INLINE LoopPlace operator*(LoopPlace a, uint32_t b) { return {a.start * b, a.step * b, a.turn}; }
SKIFF_INLINE LoopPlace operator/(LoopPlace a, uint32_t b) {
    return a.step % b == 0 ? LoopPlace(a.start / b, a.step / b, a.turn) : LoopPlace(a.value() / b);
}
SKIFF_INLINE LoopPlace operator%(LoopPlace a, uint32_t b) { return (a.step % b == 0 ? a.start : a.value()) % b; }
SKIFF_INLINE bool operator<(LoopPlace a, uint32_t b) { return a.value() < b; }
SKIFF_INLINE U32 operator>>(U32 words, LoopPlace bits) { return words >> static_cast<uint32_t>(bits.value()); }
SKIFF_INLINE uint32_t operator>>(uint32_t word, LoopPlace bits) { return word >> bits.value(); }

SKIFF_INLINE U32 operator*(U32 words, LoopPlace factor) { return words * static_cast<uint32_t>(factor.value()); }

}  // namespace
}  // namespace skiff::cpu
