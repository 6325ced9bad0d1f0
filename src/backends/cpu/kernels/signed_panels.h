// Products with tiles of tokens, for instruction sets that multiply signed bytes or whole matrices of them.
//
// Panels are unpacked to signed levels, in the order that the set's `Tiles` wants. For a SignedShape it provides:
//
//   tokens                                         in a tile
//   words                                          that a row's codes and group scales take
//   write_group(codes, group, levels, scale)       for one vector of rows, whose first word is at `codes`
//   multiply(codes, x, sums)                       of group scale times level times activation, over a block
//
// In place of the last it may have complete(kernels), which fills in a product of its own.
#pragma once

#include "backends/cpu/kernels/byte_panels.h"

namespace skiff::cpu {
namespace {

// All that is left of a format. Each group of a short block becomes a block.
struct SignedShape {
    int elements;
    int group_elements;
    bool has_minimum;
    int groups = elements / group_elements;
    int quads = group_elements / 4;  // in a group
};

template <SignedShape SHAPE>
using SignedInput = std::conditional_t<SHAPE.groups == 1, ShortInput<1, SHAPE.elements>, LongInput>;

constexpr int64_t panel_word_bytes = int64_t{panel_vectors} * vector_bytes;

// Its words are the scale, the minimum, pairs of group minimums, and the codes.
template <template <SignedShape> class Tiles, SignedShape SHAPE>
struct SignedBlock {
    static constexpr int pairs = SHAPE.has_minimum ? SHAPE.groups / 2 : 0;
    static constexpr int64_t minimum_at = panel_word_bytes, pairs_at = 2 * panel_word_bytes;
    static constexpr int64_t codes_at = SHAPE.has_minimum ? pairs_at + pairs * panel_word_bytes : minimum_at;
    static constexpr int size = codes_at + Tiles<SHAPE>::words * panel_word_bytes;
    using Input = SignedInput<SHAPE>;

    // `blocks` counts those that come out.
    template <class Block>
    [[gnu::flatten]] static void unpack(const std::byte* panels, int64_t blocks, std::byte* __restrict unpacked) {
        constexpr int parts = Block::traits.block_elements / SHAPE.elements;
        for (; blocks > 0; blocks -= parts, panels += Block::size) {
            prefetch_ahead<Block::size>(panels, streaming.lookahead);
            const Block block(panels);
            SKIFF_KEEP_ROLLED
            for (int part = 0; part < parts; part++, unpacked += size) {
                SKIFF_KEEP_ROLLED
                for (int v = 0; v < panel_vectors; v++) unpack_vector(block, part, v, unpacked + v * vector_bytes);
            }
        }
    }

    // What turns the sums of one vector of rows into floats.
    struct Terms {
        F32 scale, minimum;
        U32 minimums[std::max(pairs, 1)];

        // Rounds as the kernels for one token do.
        SKIFF_INLINE F32 add(const Input& x, U32 sum, F32 total) const {
            F32 value = to_float(sum) * scale;
            if constexpr (SHAPE.has_minimum) {
                U32 offset = {};
                if constexpr (pairs == 0) {
                    offset = splat_word(&x.sum);
                } else {
                    SKIFF_UNROLL
                    for (int pair = 0; pair < pairs; pair++)
                        offset += multiply_pairs(minimums[pair],
                                                 splat_word(x.template sums<SHAPE.group_elements>() + 2 * pair));
                }
                value = multiply_add(-minimum, to_float(offset), value);
            }
            return multiply_add(value, splat(x.scale), total);
        }
    };

    SKIFF_INLINE static Terms terms(const std::byte* vector) {
        Terms result = {load(vector)};
        if constexpr (SHAPE.has_minimum) result.minimum = load(vector + minimum_at);
        SKIFF_UNROLL
        for (int pair = 0; pair < pairs; pair++)
            result.minimums[pair] = load<U32>(vector + pairs_at + pair * panel_word_bytes);
        return result;
    }

    static void multiply(const Product& product) {
        constexpr int tokens = Tiles<SHAPE>::tokens;
        const std::byte* block = product.panels;
        for (int64_t panel = 0; panel < product.panel_count; panel++) {
            const auto* x = reinterpret_cast<const Input*>(product.input);
            F32 totals[tokens][panel_vectors] = {};
            for (int64_t left = product.blocks; left > 0; left--, block += size, x += tokens) {
                U32 sums[tokens][panel_vectors];
                Tiles<SHAPE>::multiply(block + codes_at, x, sums);
                SKIFF_UNROLL
                for (int t = 0; t < tokens; t++)
                    for (int v = 0; v < panel_vectors; v++)
                        totals[t][v] = terms(block + v * vector_bytes).add(x[t], sums[t][v], totals[t][v]);
            }
            for (int t = 0; t < tokens; t++)
                for (int v = 0; v < panel_vectors; v++)
                    store(product.output + t * product.output_stride + panel * panel_rows + v * lanes, totals[t][v]);
        }
    }

private:
    template <class Block>
    SKIFF_INLINE static void unpack_vector(const Block& block, int part, int v, std::byte* unpacked) {
        if constexpr (SHAPE.has_minimum) store(unpacked + minimum_at, block.minimum(v));
        U32 scales[SHAPE.groups] = {};
        if constexpr (SHAPE.groups == 1) {
            store(unpacked, short_group_scale(block, part, v));
        } else {
            store(unpacked, block.scale(v));
            SKIFF_UNROLL
            for (int pair = 0; pair < SHAPE.groups / 2; pair++) {
                const U32 both = block.group_scales(pair, v);
                scales[2 * pair] = as<U32>(as<I32>(both << 16) >> 16);
                scales[2 * pair + 1] = as<U32>(as<I32>(both) >> 16);
                if constexpr (SHAPE.has_minimum)
                    store(unpacked + pairs_at + pair * panel_word_bytes, block.group_minimums(pair, v));
            }
        }
        SKIFF_KEEP_ROLLED
        for (int group = 0; group < SHAPE.groups; group++) {
            const LoopPlace place = {0, 1, static_cast<size_t>(part + group)};
            U32 levels[SHAPE.quads];
            SKIFF_UNROLL
            for (int quad = 0; quad < SHAPE.quads; quad++)
                levels[quad] = as<U32>(as<U8>(block.codes(place, quad, v)) - uint8_t{Block::traits.code_zero});
            Tiles<SHAPE>::write_group(unpacked + codes_at, group, levels, scales[group]);
        }
    }
};

constexpr SignedShape signed_shape(const BlockTraits& traits) {
    return {is_long(traits) ? traits.block_elements : traits.group_elements, traits.group_elements, traits.has_minimum};
}

// The first of an input's bytes.
template <class Input>
SKIFF_INLINE const int8_t* codes_of(const Input& x) {
    return reinterpret_cast<const int8_t*>(&x.codes);
}

}  // namespace
}  // namespace skiff::cpu
