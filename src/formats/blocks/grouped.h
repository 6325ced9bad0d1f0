// The K formats: blocks of 256, whose groups have small integer scales.
#pragma once

#include "formats/blocks/accessor.h"

namespace skiff::blocks {

// For each group a byte of scale and minimum, 64 bytes of bit pairs, f16 scale, f16 minimum.
struct Q2K : ScaleAt<80> {
    static constexpr Format format = Format::q2_k;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 84,
                                           .group_elements = 16,
                                           .code_bits = 2,
                                           .has_minimum = true,
                                           .group_scale_bits = 4,
                                           .group_minimum_bits = 4,
                                           .scale_at = 80};

    template <class B>
    static typename B::F32 block_minimum(const B& block) {
        return block.f16(82u);
    }
    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return B::as_signed(block.u8(group) & 15u);
    }
    template <class B>
    static typename B::I32 group_minimum(const B& block, Place<B> group) {
        return B::as_signed(block.u8(group) >> 4u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return bit_pairs(block, 16u, quad);
    }
};

// 32 bytes of third bits, 64 of bit pairs, 8 of the scales' low nibbles, 4 of their upper bit pairs, f16 scale.
struct Q3K : ScaleAt<108> {
    static constexpr Format format = Format::q3_k;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 110,
                                           .group_elements = 16,
                                           .code_bits = 3,
                                           .code_zero = 4,
                                           .group_scale_bits = 6,
                                           .signed_group_scales = true,
                                           .scale_at = 108};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        const Word<B> low = block.u8(96u + group % 8u) >> (group / 8u * 4u) & 15u;
        const Word<B> high = block.u8(104u + group % 4u) >> (group / 4u * 2u) & 3u;
        return B::as_signed((low | high << 4u) - 32u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return bit_pairs(block, 32u, quad) | (block.u32(quad % 8u * 4u) >> (quad / 8u) & low_bits) << 2u;
    }
};

// The first 16 bytes of q4_K and q5_K: f16 scale, f16 minimum, then eight 6-bit scales and minimums. Groups 0-3
// have a byte for each. Groups 4-7 share a byte for their low nibbles and use the others' spare top bits.
struct SixBitGroups : ScaleAt<0> {
    template <class B>
    static typename B::F32 block_minimum(const B& block) {
        return block.f16(2u);
    }
    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return six_bits(block, group, 0u);
    }
    template <class B>
    static typename B::I32 group_minimum(const B& block, Place<B> group) {
        return six_bits(block, group, 4u);
    }

protected:
    // Each run of 32 bytes holds one group in its low nibbles and the next in its high ones.
    template <class B>
    static Word<B> nibbles(const B& block, uint32_t start, Place<B> quad) {
        return block.u32(start + quad / 16u * 32u + quad % 8u * 4u) >> (quad / 8u % 2u * 4u) & low_nibbles;
    }

private:
    template <class B>
    static typename B::I32 six_bits(const B& block, Place<B> group, uint32_t field) {
        const Word<B> own = block.u8(4u + field + group % 4u), shared = block.u8(12u + group % 4u);
        return B::as_signed(B::select(group < 4u, own & 63u, (shared >> field & 15u) | (own >> 6u << 4u)));
    }
};

struct Q4K : SixBitGroups {
    static constexpr Format format = Format::q4_k;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 144,
                                           .group_elements = 32,
                                           .code_bits = 4,
                                           .has_minimum = true,
                                           .group_scale_bits = 6,
                                           .group_minimum_bits = 6};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return nibbles(block, 16u, quad);
    }
};

// As q4_K, with 32 bytes of fifth bits before the nibbles: bit g belongs to group g.
struct Q5K : SixBitGroups {
    static constexpr Format format = Format::q5_k;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 176,
                                           .group_elements = 32,
                                           .code_bits = 5,
                                           .has_minimum = true,
                                           .group_scale_bits = 6,
                                           .group_minimum_bits = 6};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        const Word<B> fifth = block.u32(16u + quad % 8u * 4u) >> (quad / 8u) & 0x01010101u;
        return nibbles(block, 48u, quad) | fifth << 4u;
    }
};

// 128 bytes of nibbles, 64 of upper bit pairs, 16 signed scales, f16 scale. Each half block is packed by itself.
struct Q6K : ScaleAt<208> {
    static constexpr Format format = Format::q6_k;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 210,
                                           .group_elements = 16,
                                           .code_bits = 6,
                                           .code_zero = 32,
                                           .group_scale_bits = 8,
                                           .signed_group_scales = true,
                                           .scale_at = 208};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return block.i8(192u + group);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        const Place<B> half = quad / 32u, within = quad % 32u;
        const Word<B> low = block.u32(half * 64u + within % 16u * 4u) >> (within / 16u * 4u) & low_nibbles;
        const Word<B> high = block.u32(128u + half * 32u + within % 8u * 4u) >> (within / 8u * 2u) & 0x03030303u;
        return low | high << 4u;
    }
};

using Grouped = List<Q2K, Q3K, Q4K, Q5K, Q6K>;

}  // namespace skiff::blocks
