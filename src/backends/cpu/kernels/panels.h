// Reading panels. Each is two vectors of rows high, and each lane of a sum belongs to one row, so products need no
// horizontal additions.
#pragma once

#include "backends/cpu/kernels/loop_place.h"
#include "backends/cpu/kernels/math.h"

namespace skiff::cpu {
namespace {

constexpr int panel_vectors = 2, panel_rows = panel_vectors * lanes;
// A loop over this many elements of a block at a time finds most of their bits at constant places.
constexpr int turn_elements = 64;

// The target may lie outside the buffer, so it is no pointer arithmetic.
template <int BYTES>
SKIFF_INLINE void prefetch_ahead(const std::byte* position, int64_t lookahead) {
    constexpr int line = 64;
    if (lookahead == 0) return;
    const uintptr_t target = reinterpret_cast<uintptr_t>(position) + lookahead;
    SKIFF_UNROLL
    for (int at = 0; at < BYTES; at += line)
        __builtin_prefetch(reinterpret_cast<const void*>(target + at));  // NOLINT(performance-no-int-to-ptr)
}

template <Packing PACKING>
struct PanelBlock {
    static constexpr BlockTraits traits = PACKING.traits;
    static constexpr int size = PACKING.bytes() * panel_rows;
    static constexpr bool is_unpacked = PACKING.is_unpacked();
    const std::byte* bytes;

    SKIFF_INLINE F32 scale(int vector) const {
        if constexpr (traits.scale_type == BlockTraits::f16) return half(PACKING.scale_at, vector);
        const U32 exponent = load_bytes(bytes + PACKING.scale_at * panel_rows + lanes * vector);
        return as<F32>(as<I32>(exponent) < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    }
    SKIFF_INLINE F32 minimum(int vector) const { return half(PACKING.minimum_at, vector); }

    // The levels of a group's quad. Groups start on word boundaries, so shifts are constants even if `group` is not.
    SKIFF_INLINE U32 codes(LoopPlace group, int index, int vector) const {
        const U32 stored = quad<PACKING.codes()>(PACKING.codes_at(), group.value(), index, vector);
        if constexpr (traits.has_table() && PACKING.stored_bits < 8) return look_up(table.data(), stored);
        return stored;
    }

    // The factors of groups 2 * pair and 2 * pair + 1, as 16-bit numbers.
    SKIFF_INLINE U32 group_scales(int pair, int vector) const {
        if constexpr (traits.group_scale_bits == 0)
            return U32{} + 0x10001;
        else
            return factors<traits.signed_group_scales>(pair, vector);
    }
    SKIFF_INLINE U32 group_minimums(int pair, int vector) const {
        return factors<false>(2 * PACKING.scale_quads() + pair, vector);
    }

private:
    static constexpr auto table = traits.table;

    SKIFF_INLINE F32 half(int at, int vector) const { return load_f16(bytes + at * panel_rows + 2 * lanes * vector); }

    template <BitPlanes PLANES>
    SKIFF_INLINE U32 quad(int at, int64_t group, int index, int vector) const {
        constexpr int low_bits = PLANES.low_bits(), high_bits = PLANES.high_bits();
        static_assert(PLANES.run * low_bits % 8 == 0 && PLANES.run * high_bits % 8 == 0);
        const std::byte* words = bytes + (at + 4 * group * PLANES.run_words()) * panel_rows + vector * vector_bytes;
        const BitPlanes::Place low = PLANES.low(index), high = PLANES.high(index);
        U32 value = load_once(words + low.word * 4 * panel_rows);
        if constexpr (low_bits < 8) value = value >> low.shift & PLANES.mask(low_bits);
        if constexpr (high_bits > 0) {
            const U32 word = load_once(words + high.word * 4 * panel_rows);
            const U32 moved = high.shift < low_bits ? word << (low_bits - high.shift) : word >> (high.shift - low_bits);
            value |= moved & PLANES.mask(high_bits) << low_bits;
        }
        return value;
    }

    template <bool SIGNED>
    SKIFF_INLINE U32 factors(int pair, int vector) const {
        constexpr BitPlanes planes = PACKING.factors();
        const U16 both = as<U16>(quad<planes>(PACKING.factors_at(), 0, pair / 2, vector));
        if constexpr (SIGNED)
            return as<U32>(as<I16>(both << (16 - planes.bits - pair % 2 * 8)) >> (16 - planes.bits));
        else
            return as<U32>(pair % 2 == 0 ? both & 255 : both >> 8);
    }
};

// Gives each code a byte of its own, for panels that will meet many tokens.
template <Packing PACKING>
void unpack(const std::byte* panels, int64_t blocks, std::byte* unpacked) {
    constexpr int header_bytes = PACKING.codes_at() * panel_rows;
    constexpr int groups = PACKING.traits.groups();
    for (PanelBlock<PACKING> block = {panels}; blocks > 0; blocks--, block.bytes += block.size) {
        std::memcpy(unpacked, block.bytes, header_bytes);
        unpacked += header_bytes;
        SKIFF_KEEP_ROLLED
        for (int group = 0; group < groups; group++) {
            SKIFF_UNROLL
            for (int quad = 0; quad < PACKING.traits.group_elements / 4; quad++)
                for (int vector = 0; vector < panel_vectors; vector++, unpacked += vector_bytes)
                    store(unpacked, block.codes(group, quad, vector));
        }
    }
}

}  // namespace
}  // namespace skiff::cpu
