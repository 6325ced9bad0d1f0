// The block formats, each described once.
//
// An accessor reads one block through a reader `B`, and is instantiated both on plain integers (HostBlock) and on
// the kernel language's traced values. So it has no branches, only B::select. A reader provides:
//
//   U32, I32, F32             the value types; U32 mixes with unsigned literals
//   u8(at), i8(at), f16(at)   the value at a byte offset, as U32, I32 and F32
//   u32(at)                   four bytes; the offset is even if the block's size is
//   select(condition, a, b), as_signed(U32), from_bits(U32)
//
// An accessor provides `traits` and the terms of the formula in format.h. codes(block, quad) gives elements
// 4 * quad to 4 * quad + 3, one in each byte, lowest first. Terms that the traits rule out may be left out. A
// scale of one byte is the block's first.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "base/numeric.h"
#include "formats/format.h"
#include "formats/half.h"

namespace skiff {

struct HostBlock {
    using U32 = uint32_t;
    using I32 = int32_t;
    using F32 = float;

    const std::byte* bytes;

    U32 u8(U32 at) const { return load_unaligned<uint8_t>(bytes + at); }
    I32 i8(U32 at) const { return load_unaligned<int8_t>(bytes + at); }
    F32 f16(U32 at) const { return f16_to_float(load_unaligned<uint16_t>(bytes + at)); }
    U32 u32(U32 at) const { return load_unaligned<uint32_t>(bytes + at); }
    static U32 select(bool condition, U32 a, U32 b) { return condition ? a : b; }
    static I32 as_signed(U32 value) { return static_cast<I32>(value); }
    static F32 from_bits(U32 bits) { return std::bit_cast<F32>(bits); }
};

namespace blocks {

constexpr uint32_t low_nibbles = 0x0f0f0f0f;

// Blocks of 32: an f16 scale; with MINIMUM an f16 offset; with five BITS a word of fifth bits; then 16 bytes with
// elements 0-15 in their low nibbles and 16-31 in their high ones.
template <Format FORMAT, int BITS, bool MINIMUM>
struct NibbleBlock {
    static constexpr uint32_t fifth_bits_at = MINIMUM ? 4 : 2, nibbles_at = fifth_bits_at + (BITS == 5 ? 4 : 0);
    static constexpr Format format = FORMAT;
    static constexpr BlockTraits traits = {.block_elements = 32,
                                           .block_bytes = nibbles_at + 16,
                                           .group_elements = 32,
                                           .code_bits = BITS,
                                           .code_zero = MINIMUM ? 0 : 1 << (BITS - 1),
                                           .has_minimum = MINIMUM};

    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return block.f16(0u);
    }
    template <class B>
    static typename B::F32 block_minimum(const B& block) {
        return -block.f16(2u);
    }
    template <class B>
    static typename B::U32 codes(const B& block, typename B::U32 quad) {
        const typename B::U32 low = block.u32(nibbles_at + quad % 4u * 4u) >> (quad / 4u * 4u) & low_nibbles;
        if constexpr (BITS == 5) {
            // The product moves each of four bits to bit 4 of a byte of its own.
            return low | ((block.u32(fifth_bits_at) >> (quad * 4u) & 15u) * 0x02040810u & 0x10101010u);
        } else {
            return low;
        }
    }
};

struct Q40 : NibbleBlock<Format::q4_0, 4, false> {
    static void encode(const float* values, std::byte* block);
};
using Q41 = NibbleBlock<Format::q4_1, 4, true>;
using Q50 = NibbleBlock<Format::q5_0, 5, false>;
using Q51 = NibbleBlock<Format::q5_1, 5, true>;

// f16 scale; 32 signed bytes.
struct Q80 {
    static constexpr Format format = Format::q8_0;
    static constexpr BlockTraits traits = {
        .block_elements = 32, .block_bytes = 34, .group_elements = 32, .code_bits = 8, .code_zero = 128};

    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return block.f16(0u);
    }
    template <class B>
    static typename B::U32 codes(const B& block, typename B::U32 quad) {
        return block.u32(2u + quad * 4u) ^ 0x80808080u;
    }
    static void encode(const float* values, std::byte* block);
};

// The first 16 bytes of q4_K and q5_K: f16 scale, f16 minimum, then eight 6-bit scales and minimums. Groups 0-3
// have a byte for each. Groups 4-7 share a byte for their low nibbles and use the others' spare top bits.
struct SixBitGroups {
    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return block.f16(0u);
    }
    template <class B>
    static typename B::F32 block_minimum(const B& block) {
        return block.f16(2u);
    }
    template <class B>
    static typename B::I32 group_scale(const B& block, typename B::U32 group) {
        return six_bits(block, group, 0u);
    }
    template <class B>
    static typename B::I32 group_minimum(const B& block, typename B::U32 group) {
        return six_bits(block, group, 4u);
    }

protected:
    // Each run of 32 bytes holds one group in its low nibbles and the next in its high ones.
    template <class B>
    static typename B::U32 nibbles(const B& block, uint32_t start, typename B::U32 quad) {
        return block.u32(start + quad / 16u * 32u + quad % 8u * 4u) >> (quad / 8u % 2u * 4u) & low_nibbles;
    }

private:
    template <class B>
    static typename B::I32 six_bits(const B& block, typename B::U32 group, uint32_t field) {
        const typename B::U32 own = block.u8(4u + field + group % 4u), shared = block.u8(12u + group % 4u);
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
    static typename B::U32 codes(const B& block, typename B::U32 quad) {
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
    static typename B::U32 codes(const B& block, typename B::U32 quad) {
        const typename B::U32 fifth = block.u32(16u + quad % 8u * 4u) >> (quad / 8u) & 0x01010101u;
        return nibbles(block, 48u, quad) | fifth << 4u;
    }
};

// 128 bytes of nibbles, 64 of upper bit pairs, 16 signed scales, f16 scale. Each half block is packed by itself.
struct Q6K {
    static constexpr Format format = Format::q6_k;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 210,
                                           .group_elements = 16,
                                           .code_bits = 6,
                                           .code_zero = 32,
                                           .group_scale_bits = 8,
                                           .signed_group_scales = true};

    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return block.f16(208u);
    }
    template <class B>
    static typename B::I32 group_scale(const B& block, typename B::U32 group) {
        return block.i8(192u + group);
    }
    template <class B>
    static typename B::U32 codes(const B& block, typename B::U32 quad) {
        using U32 = typename B::U32;
        const U32 half = quad / 32u, within = quad % 32u;
        const U32 low = block.u32(half * 64u + within % 16u * 4u) >> (within / 16u * 4u) & low_nibbles;
        const U32 high = block.u32(128u + half * 32u + within % 8u * 4u) >> (within / 8u * 2u) & 0x03030303u;
        return low | high << 4u;
    }
};

// 2^(e - 128), which is subnormal for the two lowest.
template <class B>
typename B::F32 exponent_scale(typename B::U32 e) {
    return B::from_bits(B::select(e < 2u, (e + 1u) << 21u, (e + 0xffffffffu) << 23u));
}

// An E8M0 scale, then 16 bytes of E2M1 floats, arranged as q4_0's codes. Doubled, those are integers up to 12.
struct Mxfp4 {
    static constexpr Format format = Format::mxfp4;
    static constexpr BlockTraits traits = {.block_elements = 32,
                                           .block_bytes = 17,
                                           .group_elements = 32,
                                           .code_bits = 4,
                                           .code_zero = 12,
                                           .scale_type = BlockTraits::exponent,
                                           .table_bits = 5,
                                           .table = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}};

    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return exponent_scale<B>(block.u8(0u));
    }
    template <class B>
    static typename B::U32 codes(const B& block, typename B::U32 quad) {
        return block.u32(1u + quad % 4u * 4u) >> (quad / 4u * 4u) & low_nibbles;
    }
};

template <class... Accessors>
struct List {
    // Calls visitor(Accessor{}) for the format's accessor, and says whether it has one.
    template <class Visitor>
    static bool visit(Format format, const Visitor& visitor) {
        return ((format == Accessors::format && (visitor(Accessors{}), true)) || ...);
    }
};

using All = List<Q40, Q41, Q50, Q51, Q80, Q4K, Q5K, Q6K, Mxfp4>;

}  // namespace blocks
}  // namespace skiff
