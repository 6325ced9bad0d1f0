// Where the terms of a block lie in the CPU's layouts. Everything follows from the format's traits.
#pragma once

#include <bit>
#include <cstdint>

#include "formats/cache_block.h"

namespace skiff::cpu {

// Holds quads, words with one small integer in each byte, without a spare bit. The low bits of a run of quads form a
// plane whose width is a power of two. Any remaining bits form a second plane, which comes first in memory. Runs are
// short, because a processor's prefetcher loses track of a reader that jumps between planes.
struct BitPlanes {
    int bits;
    int quads;
    int run = quads;

    struct Place {
        int word;
        int shift;
    };

    constexpr int low_bits() const { return static_cast<int>(std::bit_floor(static_cast<unsigned>(bits))); }
    constexpr int high_bits() const { return bits - low_bits(); }
    constexpr int words() const { return quads * bits / 8; }
    constexpr int run_words() const { return run * bits / 8; }
    constexpr Place high(int quad) const { return place(0, high_bits(), quad); }
    constexpr Place low(int quad) const { return place(run * high_bits() / 8, low_bits(), quad); }
    constexpr Place place(int first_word, int width, int quad) const {
        return {quad / run * run_words() + first_word + quad % run * width / 8, quad % run * width % 8};
    }
    static constexpr uint32_t mask(int width) { return ((1u << width) - 1) * 0x01010101u; }
};

// A block of a panel: some rows of a matrix, interleaved so that each lane of a vector serves one row. It holds the
// scale, the f16 minimum, the words of group factors and the words of codes, each for all rows in turn. So the
// offsets here are bytes per row, to be multiplied by the panel's rows.
struct Packing {
    BlockTraits traits;
    int stored_bits = traits.code_bits;  // 8 in a panel that was unpacked for a prompt, which holds levels

    static constexpr int scale_at = 0, minimum_at = 2;

    // The group scales, then the group minimums.
    constexpr int scale_quads() const { return traits.group_scale_bits > 0 ? traits.groups() / 4 : 0; }
    constexpr int minimum_quads() const { return traits.group_minimum_bits > 0 ? traits.groups() / 4 : 0; }
    constexpr BitPlanes factors() const { return {traits.group_scale_bits, scale_quads() + minimum_quads()}; }
    // Neighbouring groups lie two bytes apart in their quad, so that a mask leaves them as a pair of 16-bit numbers.
    static constexpr int factor_shift(int group) { return group % 2 * 16 + group / 2 % 2 * 8; }

    constexpr BitPlanes codes() const { return {stored_bits, traits.block_elements / 4, traits.group_elements / 4}; }
    constexpr int factors_at() const { return traits.scale_bytes() + (traits.has_minimum ? 2 : 0); }
    constexpr int codes_at() const { return factors_at() + 4 * factors().words(); }
    constexpr int bytes() const { return codes_at() + 4 * codes().words(); }
    constexpr bool is_unpacked() const { return stored_bits > traits.code_bits; }
    constexpr Packing unpacked() const { return {traits, 8}; }
};

// Whether a format's terms fill a Packing exactly, with each group starting a word.
constexpr bool fits_planes(const BlockTraits& traits) {
    const Packing packing = {traits};
    const int quads = traits.group_elements / 4;
    return !traits.has_grid && traits.scale_type != BlockTraits::other && packing.bytes() == traits.block_bytes &&
           quads * packing.codes().low_bits() % 8 == 0 && quads * packing.codes().high_bits() % 8 == 0;
}

// The block of a panel for every other format: the file's own words, each for all rows in turn. Two bytes that are
// left over are the scale, and come first.
struct WordPacking {
    int words;
    int words_at;       // in the panel, in bytes per row
    int file_words_at;  // in the file's block

    constexpr explicit WordPacking(const BlockTraits& traits)
        : words(traits.block_bytes / 4),
          words_at(traits.block_bytes % 4),
          file_words_at(traits.scale_at == 0 ? words_at : 0) {}
};

// A panel of floats holds one column after another, and is padded with zeros to whole blocks of this many.
constexpr int float_block_elements = 8;

// For each of a row's blocks in turn, a page of quantized values holds all its tokens' f16 scales, then any offsets,
// and then the rest of each token's block as a file has it, except that codes of eight bits are unsigned.
//
// Evenly spaced codes of four bits lie in quads instead. Word j of quad q has byte j of the tokens q, q + 16, q + 32
// and q + 48.
constexpr int value_quads = 16;

struct ValuePacking {
    static constexpr int quad_bytes = 4 * CacheBlock::size / 2;

    int header_bytes, code_bytes;  // of one token
    bool in_quads;

    constexpr explicit ValuePacking(const BlockTraits& traits)
        : header_bytes(CacheBlock::header_bytes(traits)),
          code_bytes(traits.block_bytes - header_bytes),
          in_quads(traits.code_bits == 4 && !traits.has_table()) {}
};

}  // namespace skiff::cpu
