// Formats whose blocks hold indices into a codebook of four or eight values, an octet, with signs or a shift beside
// them. Group scales are odd numbers.
//
// Beyond accessor.h, each gives index(block, quad) and signs(block, quad), whose lowest bits are those that
// formats/grid.h describes for the quad's octet.
#pragma once

#include "formats/blocks/accessor.h"
#include "formats/grid.h"

namespace skiff::blocks {

// A word for each entry of a grid. A quad has a byte for each value. An octet's second quad lies two bits above its
// first, so that one look-up serves both: each value gives the bits MASK of FACTOR * value + OFFSET.
template <auto& GRID, int FACTOR, int OFFSET, uint32_t MASK>
inline constexpr auto grid_words = [] {
    std::array<uint32_t, GRID.size()> words = {};
    for (size_t entry = 0; entry < words.size(); entry++) {
        uint32_t word = 0, i = 0;
        for (const auto value : GRID[entry]) {
            word |= ((FACTOR * value + OFFSET) & MASK) << (i % 4 * 8 + i / 4 * 2);
            i++;
        }
        words[entry] = word;
    }
    return words;
}();

// The f16 that leads a block, over a power of two.
template <int DIVISOR>
struct ScaleOver {
    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return block.f16(0u) * (1.0f / DIVISOR);
    }
};

template <auto& GRID, GridSigns SIGNS>
struct WithGrid {
    static constexpr auto& grid = GRID;
    static constexpr GridSigns grid_signs = SIGNS;
};

// Tells a reader that each odd quad asks for the same entry as the one before it.
struct Octets {
    static constexpr bool has_octets = true;
};

// A reader that can work on each byte of a word applies signs itself, in a third of the instructions.
template <class B>
concept HasByteLanes = B::has_byte_lanes;

template <class B>
typename B::I32 odd_scale(Word<B> stored) {
    return B::as_signed(stored << 1u | 1u);
}

// Mirrors the codes about their zero, the middle of BITS bits, where `signs` has a 1 in the byte.
template <uint32_t BITS, class B>
Word<B> mirrored(Word<B> codes, Word<B> signs) {
    return (codes ^ ((signs << BITS) - signs)) + signs;
}

// Applies a quad's signs, from its octet's eight.
template <uint32_t BITS, class B>
Word<B> with_signs(Word<B> codes, Word<B> eight_bits, Place<B> quad) {
    if constexpr (HasByteLanes<B>)
        return B::mirrored(codes, BITS, eight_bits, quad % 2u);
    else
        return mirrored<BITS, B>(codes, spread_bits<B>(eight_bits >> (quad % 2u * 4u) & 15u));
}

// Applies a quad's signs, from its octet's seven. The eighth makes their count even.
template <class B>
Word<B> with_even_signs(Word<B> codes, Word<B> seven_bits, Place<B> quad) {
    if constexpr (HasByteLanes<B>) {
        return B::mirrored(codes, 7, B::with_parity(seven_bits & 127u), quad % 2u);
    } else {
        const Word<B> first = spread_bits<B>(seven_bits & 15u), second = spread_bits<B>(seven_bits >> 4u & 7u);
        return mirrored<7, B>(codes,
                              B::select(quad % 2u < 1u, first, second | ((first + second) * low_bits & 0x01000000u)));
    }
}

// For each of an octet's magnitudes, twice its rank among 8, 25 and 43. The second quad has the upper nibbles.
template <auto& GRID>
inline constexpr auto iq2_rank_words = [] {
    std::array<uint32_t, GRID.size()> words = {};
    for (size_t entry = 0; entry < words.size(); entry++)
        for (uint32_t i = 0; i < 8; i++) words[entry] |= GRID[entry][i] / 16u * 2u << (i % 4 * 8 + i / 4 * 4);
    return words;
}();

// `signs` starts with the octet's eight, or with seven if the eighth makes their count even.
template <auto& GRID, int SIGNS, class B>
Word<B> iq2_codes(const B& block, Word<B> index, Word<B> signs, Place<B> quad) {
    if constexpr (HasByteLanes<B>) {
        // Each sign goes beside its value's rank, and a second product adds them up.
        static constexpr uint8_t codes[16] = {64 + 8, 64 - 8, 64 + 25, 64 - 25, 64 + 43, 64 - 43};
        const Word<B> seven = (signs & 127u) * 0x00204081u & 0x11111111u;
        const Word<B> eighth = (SIGNS == 7 ? seven * 0x11111111u : signs << 21u) & 0x10000000u;
        const Word<B> both = block.entry(iq2_rank_words<GRID>, index) | seven | eighth;
        return B::look_up(codes, both >> (quad % 2u * 4u) & low_nibbles);
    } else {
        // The magnitudes differ only in the bits 0x33.
        const Word<B> differing = block.entry(grid_words<GRID, 1, 0, 0x33>, index) >> (quad % 2u * 2u) & 0x33333333u;
        const Word<B> magnitudes = differing | (64 + 8) * low_bits;
        if constexpr (SIGNS == 7)
            return with_even_signs<B>(magnitudes, signs, quad);
        else
            return with_signs<7, B>(magnitudes, signs, quad);
    }
}

// Eight times the value, which is -1, 0 or 1 with an eighth added or, if `lowered` is 1, subtracted.
template <class B>
Word<B> iq1_codes(const B& block, Word<B> index, Word<B> lowered, Place<B> quad) {
    const Word<B> both = block.entry(grid_words<codebooks::iq1_grid, 8, 8, 0x18>, index);
    return (both >> (quad % 2u * 2u) & 0x18181818u) | ((lowered - 1u) & 2 * low_bits);
}

// f16 scale; each octet's low index byte; for each group 16 bits: four times three more, a scale and the shift's sign.
struct Iq1S : ScaleOver<8>, Octets, WithGrid<codebooks::iq1_grid, GridSigns::group_shift> {
    static constexpr Format format = Format::iq1_s;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 50,
                                           .group_elements = 32,
                                           .code_bits = 5,
                                           .code_zero = 9,
                                           .group_scale_bits = 4,
                                           .has_grid = true};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return odd_scale<B>(block.u16(34u + group * 2u) >> 12u & 7u);
    }
    template <class B>
    static Word<B> index(const B& block, Place<B> quad) {
        return block.u8(2u + quad / 2u) | (block.u16(34u + quad / 8u * 2u) >> (quad / 2u % 4u * 3u) & 7u) << 8u;
    }
    template <class B>
    static Word<B> signs(const B& block, Place<B> quad) {
        return block.u16(34u + quad / 8u * 2u) >> 15u;
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return iq1_codes(block, index(block, quad), signs(block, quad), quad);
    }
};

// Each octet's low index byte; its nibble of three more bits and the shift's sign; then four times 16 bits, with four
// group scales below a nibble of the f16 scale.
struct Iq1M : Octets, WithGrid<codebooks::iq1_grid, GridSigns::octet_shift> {
    static constexpr Format format = Format::iq1_m;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 56,
                                           .group_elements = 16,
                                           .code_bits = 5,
                                           .code_zero = 9,
                                           .group_scale_bits = 4,
                                           .scale_type = BlockTraits::other,
                                           .has_grid = true};

    template <class B>
    static typename B::F32 block_scale(const B& block) {
        const Word<B> nibbles = (block.u32(48u) >> 12u & 0x000f000fu) | (block.u32(52u) >> 4u & 0x0f000f00u);
        return B::from_f16_bits((nibbles | nibbles >> 12u) & 0xffffu) * 0.125f;
    }
    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return odd_scale<B>(block.u16(48u + group / 4u * 2u) >> (group % 4u * 3u) & 7u);
    }
    template <class B>
    static Word<B> index(const B& block, Place<B> quad) {
        return block.u8(quad / 2u) | (nibble(block, 32u, quad / 2u) & 7u) << 8u;
    }
    template <class B>
    static Word<B> signs(const B& block, Place<B> quad) {
        return nibble(block, 32u, quad / 2u) >> 3u;
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return iq1_codes(block, index(block, quad), signs(block, quad), quad);
    }
    static void set_scale(std::byte* block, float scale) {
        for (int i = 0; i < 4; i++) {
            std::byte& byte = block[49 + 2 * i];
            byte = (byte & std::byte{15}) | static_cast<std::byte>(float_to_f16(scale) >> 4 * i << 4);
        }
    }
};

// f16 scale; for each group four indices, then a word of four times seven signs and a scale.
struct Iq2Xxs : ScaleOver<8>, Octets, WithGrid<codebooks::iq2_xxs_grid, GridSigns::even> {
    static constexpr Format format = Format::iq2_xxs;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 66,
                                           .group_elements = 32,
                                           .code_bits = 7,
                                           .code_zero = 64,
                                           .group_scale_bits = 5,
                                           .has_grid = true};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return odd_scale<B>(block.u8(9u + group * 8u) >> 4u);
    }
    template <class B>
    static Word<B> index(const B& block, Place<B> quad) {
        return block.u8(2u + quad / 8u * 8u + quad / 2u % 4u);
    }
    template <class B>
    static Word<B> signs(const B& block, Place<B> quad) {
        return block.u32(6u + quad / 8u * 8u) >> (quad / 2u % 4u * 7u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return iq2_codes<grid, 7>(block, index(block, quad), signs(block, quad), quad);
    }
};

// f16 scale; for each octet nine bits of index and seven signs; a nibble of scale for each group.
struct Iq2Xs : ScaleOver<8>, Octets, WithGrid<codebooks::iq2_xs_grid, GridSigns::even> {
    static constexpr Format format = Format::iq2_xs;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 74,
                                           .group_elements = 16,
                                           .code_bits = 7,
                                           .code_zero = 64,
                                           .group_scale_bits = 5,
                                           .has_grid = true};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return odd_scale<B>(nibble(block, 66u, group));
    }
    template <class B>
    static Word<B> index(const B& block, Place<B> quad) {
        return block.u16(2u + quad / 2u * 2u) & 511u;
    }
    template <class B>
    static Word<B> signs(const B& block, Place<B> quad) {
        return block.u16(2u + quad / 2u * 2u) >> 9u;
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return iq2_codes<grid, 7>(block, index(block, quad), signs(block, quad), quad);
    }
};

// f16 scale; each octet's low index byte; its eight signs; its two more index bits; a nibble of scale for each group.
struct Iq2S : ScaleOver<8>, Octets, WithGrid<codebooks::iq2_s_grid, GridSigns::all> {
    static constexpr Format format = Format::iq2_s;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 82,
                                           .group_elements = 16,
                                           .code_bits = 7,
                                           .code_zero = 64,
                                           .group_scale_bits = 5,
                                           .has_grid = true};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return odd_scale<B>(nibble(block, 74u, group));
    }
    template <class B>
    static Word<B> index(const B& block, Place<B> quad) {
        return block.u8(2u + quad / 2u) | (block.u8(66u + quad / 8u) >> (quad / 2u % 4u * 2u) & 3u) << 8u;
    }
    template <class B>
    static Word<B> signs(const B& block, Place<B> quad) {
        return block.u8(34u + quad / 2u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return iq2_codes<grid, 8>(block, index(block, quad), signs(block, quad), quad);
    }
};

// f16 scale; each quad's index; for each group a word of four times seven signs and a scale.
struct Iq3Xxs : ScaleOver<4>, WithGrid<codebooks::iq3_xxs_grid, GridSigns::even> {
    static constexpr Format format = Format::iq3_xxs;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 98,
                                           .group_elements = 32,
                                           .code_bits = 7,
                                           .code_zero = 64,
                                           .group_scale_bits = 5,
                                           .has_grid = true};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return odd_scale<B>(block.u8(69u + group * 4u) >> 4u);
    }
    template <class B>
    static Word<B> index(const B& block, Place<B> quad) {
        return block.u8(2u + quad);
    }
    template <class B>
    static Word<B> signs(const B& block, Place<B> quad) {
        return block.u32(66u + quad / 8u * 4u) >> (quad / 2u % 4u * 7u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        const Word<B> magnitudes = block.entry(grid_words<grid, 1, 64, 255>, index(block, quad));
        return with_even_signs<B>(magnitudes, signs(block, quad), quad);
    }
};

// f16 scale; each quad's low index byte; its ninth index bit; its four signs; a nibble of scale for each group.
struct Iq3S : ScaleAt<0>, WithGrid<codebooks::iq3_s_grid, GridSigns::all> {
    static constexpr Format format = Format::iq3_s;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 110,
                                           .group_elements = 32,
                                           .code_bits = 5,
                                           .code_zero = 16,
                                           .group_scale_bits = 5,
                                           .has_grid = true};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return odd_scale<B>(nibble(block, 106u, group));
    }
    template <class B>
    static Word<B> index(const B& block, Place<B> quad) {
        return block.u8(2u + quad) | (block.u8(66u + quad / 8u) >> (quad % 8u) & 1u) << 8u;
    }
    template <class B>
    static Word<B> signs(const B& block, Place<B> quad) {
        return block.u8(74u + quad / 2u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return with_signs<5, B>(block.entry(grid_words<grid, 1, 16, 255>, index(block, quad)), signs(block, quad),
                                quad);
    }
};

using Grids = List<Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S>;

}  // namespace skiff::blocks
