// What the descriptions of block formats share.
//
// An accessor reads one block through a reader `B`. It is instantiated on plain integers (HostBlock), on the CPU's
// vectors with a block in each lane, and on the kernel language's traced values. So it has no branches, only
// B::select. A reader provides:
//
//   U32, I32, F32             the types of what a block holds; U32 mixes with unsigned literals and with Place
//   Place                     the type of offsets, and of the numbers of quads and groups
//   u8(at), u16(at)           the value at a byte offset, as U32
//   i8(at), f16(at)           the same as I32 and F32
//   u32(at)                   four bytes, a whole number of words past the block's start or its leading scale
//   entry(words, index)       a word of a codebook
//   select(condition, a, b), as_signed(U32), from_bits(U32), from_f16_bits(U32)
//
// Offsets are made with + - * / % and select alone, which the kernel language folds.
//
// An accessor provides `traits` and the terms of the formula in format.h. codes(block, quad) gives elements
// 4 * quad to 4 * quad + 3, one in each byte, lowest first. Terms that the traits rule out may be left out. With a
// scale of the type `other`, set_scale(block, scale) gives random blocks their size.
#pragma once

#include "formats/blocks/host_block.h"

namespace skiff::blocks {

template <class B>
using Word = typename B::U32;
template <class B>
using Place = typename B::Place;

constexpr uint32_t low_nibbles = 0x0f0f0f0f, low_bits = 0x01010101;

// Moves each of four bits to the bottom of a byte of its own.
template <class B>
Word<B> spread_bits(Word<B> four_bits) {
    return four_bits * 0x00204081u & low_bits;
}

// Of nibbles that follow each other from byte `start`.
template <class B>
Word<B> nibble(const B& block, uint32_t start, Place<B> index) {
    return block.u8(start + index / 2u) >> (index % 2u * 4u) & 15u;
}

// Each run of 32 bytes holds 128 codes of two bits: 32 in the lowest bits, the next 32 above them, and so on.
template <class B>
Word<B> bit_pairs(const B& block, uint32_t start, Place<B> quad) {
    return block.u32(start + quad / 32u * 32u + quad % 8u * 4u) >> (quad / 8u % 4u * 2u) & 0x03030303u;
}

template <uint32_t AT>
struct ScaleAt {
    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return block.f16(AT);
    }
};

// A group's elements are scale * (level - code_zero) - minimum.
struct GroupFactors {
    float scale, minimum = 0;
};

template <class Accessor, class B>
GroupFactors factors_of(const B& block, uint32_t group) {
    constexpr BlockTraits traits = Accessor::traits;
    GroupFactors factors = {Accessor::block_scale(block)};
    if constexpr (traits.group_scale_bits > 0) factors.scale *= Accessor::group_scale(block, group);
    if constexpr (traits.has_minimum) factors.minimum = Accessor::block_minimum(block);
    if constexpr (traits.group_minimum_bits > 0) factors.minimum *= Accessor::group_minimum(block, group);
    return factors;
}

template <class... Accessors>
struct List {
    // Calls visitor(Accessor{}) for the format's accessor, and says whether it has one.
    template <class Visitor>
    static bool visit(Format format, const Visitor& visitor) {
        return ((format == Accessors::format && (visitor(Accessors{}), true)) || ...);
    }
    template <class... Others>
    constexpr List<Accessors..., Others...> operator+(List<Others...>) const {
        return {};
    }
};

}  // namespace skiff::blocks
