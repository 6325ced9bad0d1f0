// Formats with one f16 scale for a block of evenly spaced levels.
#pragma once

#include "formats/blocks/accessor.h"

namespace skiff::blocks {

// Blocks of 32: an f16 scale; with MINIMUM an f16 offset; with five BITS a word of fifth bits; then 16 bytes with
// elements 0-15 in their low nibbles and 16-31 in their high ones.
template <Format FORMAT, int BITS, bool MINIMUM>
struct NibbleBlock : ScaleAt<0> {
    static constexpr uint32_t fifth_bits_at = MINIMUM ? 4 : 2, nibbles_at = fifth_bits_at + (BITS == 5 ? 4 : 0);
    static constexpr Format format = FORMAT;
    static constexpr BlockTraits traits = {.block_elements = 32,
                                           .block_bytes = nibbles_at + 16,
                                           .group_elements = 32,
                                           .code_bits = BITS,
                                           .code_zero = MINIMUM ? 0 : 1 << (BITS - 1),
                                           .has_minimum = MINIMUM};

    template <class B>
    static typename B::F32 block_minimum(const B& block) {
        return -block.f16(2u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        const Word<B> low = block.u32(nibbles_at + quad % 4u * 4u) >> (quad / 4u * 4u) & low_nibbles;
        if constexpr (BITS == 5) {
            // The product moves each of four bits to bit 4 of a byte of its own.
            return low | ((block.u32(fifth_bits_at) >> (quad * 4u) & 15u) * 0x02040810u & 0x10101010u);
        } else {
            return low;
        }
    }
};

using Q40 = NibbleBlock<Format::q4_0, 4, false>;
using Q41 = NibbleBlock<Format::q4_1, 4, true>;
using Q50 = NibbleBlock<Format::q5_0, 5, false>;
using Q51 = NibbleBlock<Format::q5_1, 5, true>;

// f16 scale; 32 signed bytes.
struct Q80 : ScaleAt<0> {
    static constexpr Format format = Format::q8_0;
    static constexpr BlockTraits traits = {
        .block_elements = 32, .block_bytes = 34, .group_elements = 32, .code_bits = 8, .code_zero = 128};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return block.u32(2u + quad * 4u) ^ 0x80808080u;
    }
};

// f16 scale; a bit for each of 128 elements, set for +1 and clear for -1.
struct Q10 : ScaleAt<0> {
    static constexpr Format format = Format::q1_0;
    static constexpr BlockTraits traits = {.block_elements = 128,
                                           .block_bytes = 18,
                                           .group_elements = 32,
                                           .code_bits = 1,
                                           .code_zero = 1,
                                           .table_bits = 2,
                                           .table = {0, 2}};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return spread_bits<B>(nibble(block, 2u, quad));
    }
};

// f16 scale; two bits for each of 64 elements, in order.
struct Q20 : ScaleAt<0> {
    static constexpr Format format = Format::q2_0;
    static constexpr BlockTraits traits = {
        .block_elements = 64, .block_bytes = 18, .group_elements = 32, .code_bits = 2, .code_zero = 1};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        const Word<B> byte = block.u8(2u + quad), twice = byte | byte << 12u;
        return (twice | twice << 6u) & 0x03030303u;
    }
};

// Ternary digits; f16 scale. A byte is a fraction of 256 whose first digits in base three are codes. 32 bytes hold
// five runs of 32 codes, 16 bytes five runs of 16, and four bytes four runs of four.
struct Tq10 : ScaleAt<52> {
    static constexpr Format format = Format::tq1_0;
    static constexpr BlockTraits traits = {
        .block_elements = 256, .block_bytes = 54, .group_elements = 32, .code_bits = 2, .code_zero = 1, .scale_at = 52};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        const Place<B> at = B::select(quad < 40u, quad % 8u * 4u, B::select(quad < 60u, 32u + quad % 4u * 4u, 48u));
        const Place<B> digit = B::select(quad < 40u, quad / 8u, B::select(quad < 60u, quad / 4u - 10u, quad % 4u));
        const Place<B> power_of_three = B::select(digit < 4u, 0x1b090301u >> (digit % 4u * 8u) & 255u, 81u);
        // Alternate bytes have room for their products.
        constexpr uint32_t alternate = 0x00ff00ff;
        const Word<B> bytes = block.u32(at);
        const Word<B> even = (bytes & alternate) * power_of_three & alternate;
        const Word<B> odd = (bytes >> 8u & alternate) * power_of_three & alternate;
        return (even * 3u >> 8u & alternate) | (odd * 3u & alternate << 8u);
    }
};

// 64 bytes of bit pairs; f16 scale.
struct Tq20 : ScaleAt<64> {
    static constexpr Format format = Format::tq2_0;
    static constexpr BlockTraits traits = {
        .block_elements = 256, .block_bytes = 66, .group_elements = 32, .code_bits = 2, .code_zero = 1, .scale_at = 64};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return bit_pairs(block, 0u, quad);
    }
};

using Linear = List<Q40, Q41, Q50, Q51, Q80, Q10, Q20, Tq10, Tq20>;

}  // namespace skiff::blocks
