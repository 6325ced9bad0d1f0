// Unpacked panels that forget their format, so that many formats share a few kernels for tiles of tokens.
#pragma once

#include "backends/cpu/kernels/byte_dot.h"
#include "backends/cpu/kernels/inputs.h"
#include "backends/cpu/kernels/panels.h"

namespace skiff::cpu {
namespace {

// A long block is summed in integers. A short one is summed group by group, in floats.
constexpr bool is_long(const BlockTraits& traits) { return traits.block_elements == LongInput::elements; }

template <class Block>
SKIFF_INLINE F32 short_group_scale(const Block& block, int group, int vector) {
    if constexpr (Block::traits.group_scale_bits > 0)
        return block.scale(vector) * to_float(block.group_scale(group, vector));
    else
        return block.scale(vector);
}

// Each group of a short block becomes a block. Levels move to the middle of one of a few widths.
constexpr BlockTraits byte_traits(const BlockTraits& traits) {
    const bool width_matters = ByteDot<5>::max_quads != ByteDot<7>::max_quads;
    const int bits = !width_matters ? 8 : traits.level_bits() <= 5 ? 5 : std::max(traits.level_bits(), 7);
    return {.block_elements = is_long(traits) ? traits.block_elements : traits.group_elements,
            .group_elements = traits.group_elements,
            .code_bits = bits,
            .code_zero = traits.has_minimum ? 0 : 1 << (bits - 1),
            .has_minimum = traits.has_minimum};
}

// As PanelBlock. Its words are the f32 scale and minimum, pairs of group scales and minimums, and quads of levels.
template <BlockTraits TRAITS>
struct ByteBlock {
    static constexpr BlockTraits traits = TRAITS;
    static constexpr int pairs = TRAITS.groups() / 2, terms = TRAITS.has_minimum ? 2 : 1;
    static constexpr int scales_at = terms, minimums_at = scales_at + pairs, codes_at = scales_at + terms * pairs;
    static constexpr int size = (4 * codes_at + TRAITS.block_elements) * panel_rows;
    static constexpr bool is_unpacked = true;
    const std::byte* bytes;

    SKIFF_INLINE static int64_t offset(int64_t word, int vector) {
        return (word * panel_vectors + vector) * vector_bytes;
    }

    SKIFF_INLINE F32 scale(int vector) const { return load(bytes + offset(0, vector)); }
    SKIFF_INLINE F32 minimum(int vector) const { return load(bytes + offset(1, vector)); }
    SKIFF_INLINE U32 group_scales(int pair, int vector) const {
        return load<U32>(bytes + offset(scales_at + pair, vector));
    }
    SKIFF_INLINE U32 group_minimums(int pair, int vector) const {
        return load<U32>(bytes + offset(minimums_at + pair, vector));
    }
    SKIFF_INLINE U32 codes(LoopPlace group, int index, int vector) const {
        return load<U32>(bytes + offset(codes_at + group.value() * (TRAITS.group_elements / 4) + index, vector));
    }
};

template <class Bytes, class Block>
SKIFF_INLINE void unpack_long_terms(const Block& block, std::byte* unpacked) {
    SKIFF_KEEP_ROLLED
    for (int v = 0; v < panel_vectors; v++) {
        store(unpacked + Bytes::offset(0, v), block.scale(v));
        if constexpr (Block::traits.has_minimum) store(unpacked + Bytes::offset(1, v), block.minimum(v));
        SKIFF_UNROLL
        for (int pair = 0; pair < Bytes::pairs; pair++) {
            store(unpacked + Bytes::offset(Bytes::scales_at + pair, v), block.group_scales(pair, v));
            if constexpr (Block::traits.has_minimum)
                store(unpacked + Bytes::offset(Bytes::minimums_at + pair, v), block.group_minimums(pair, v));
        }
    }
}

// `blocks` counts those that come out.
template <class Block>
[[gnu::flatten]] void unpack_to_bytes(const std::byte* panels, int64_t blocks, std::byte* __restrict unpacked) {
    constexpr BlockTraits traits = Block::traits;
    using Bytes = ByteBlock<byte_traits(traits)>;
    constexpr int groups = traits.groups(), quads = traits.group_elements / 4;
    constexpr uint32_t raise = (Bytes::traits.code_zero - traits.code_zero) * 0x01010101u;
    for (; blocks > 0; blocks -= is_long(traits) ? 1 : groups, panels += Block::size) {
        const Block block(panels);
        if constexpr (is_long(traits)) unpack_long_terms<Bytes>(block, unpacked);
        SKIFF_KEEP_ROLLED
        for (int group = 0; group < groups; group++) {
            prefetch_ahead<Block::size / groups>(panels + group * (Block::size / groups), streaming.lookahead);
            SKIFF_KEEP_ROLLED
            for (int v = 0; v < panel_vectors; v++) {
                if constexpr (!is_long(traits))
                    store(unpacked + Bytes::offset(0, v), short_group_scale(block, group, v));
                std::byte* levels =
                    unpacked + Bytes::offset(Bytes::codes_at + (is_long(traits) ? group * quads : 0), v);
                SKIFF_UNROLL
                for (int quad = 0; quad < quads; quad++)
                    store(levels + Bytes::offset(quad, 0),
                          block.codes({0, 1, static_cast<size_t>(group)}, quad, v) + raise);
            }
            if (!is_long(traits) || group == groups - 1) unpacked += Bytes::size;
        }
    }
}

}  // namespace
}  // namespace skiff::cpu
