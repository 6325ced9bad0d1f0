// Formats whose four-bit codes choose among unevenly spaced levels.
#pragma once

#include "formats/blocks/accessor.h"

namespace skiff::blocks {

template <auto& VALUES, int ZERO>
constexpr auto levels_of = [] {
    std::array<uint8_t, 16> levels = {};
    for (size_t code = 0; code < levels.size(); code++) levels[code] = VALUES[code] + ZERO;
    return levels;
}();

// Each run of RUN codes has its first half in the low nibbles of its bytes, and its second half in the high ones.
template <uint32_t RUN, class B>
Word<B> split_nibbles(const B& block, uint32_t start, Place<B> quad) {
    constexpr uint32_t words = RUN / 8;
    return block.u32(start + (quad / (2 * words) * words + quad % words) * 4u) >> (quad / words % 2u * 4u) &
           low_nibbles;
}

// f16 scale; 16 bytes of nibbles.
struct Iq4Nl : ScaleAt<0> {
    static constexpr Format format = Format::iq4_nl;
    static constexpr BlockTraits traits = {.block_elements = 32,
                                           .block_bytes = 18,
                                           .group_elements = 32,
                                           .code_bits = 4,
                                           .code_zero = 128,
                                           .table_bits = 8,
                                           .table = levels_of<codebooks::iq4_values, 128>};

    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return split_nibbles<32>(block, 2u, quad);
    }
};

// f16 scale; two bytes of the scales' upper bit pairs, four of their low nibbles; 128 bytes of nibbles.
struct Iq4Xs : ScaleAt<0> {
    static constexpr Format format = Format::iq4_xs;
    static constexpr BlockTraits traits = {.block_elements = 256,
                                           .block_bytes = 136,
                                           .group_elements = 32,
                                           .code_bits = 4,
                                           .code_zero = 128,
                                           .group_scale_bits = 6,
                                           .signed_group_scales = true,
                                           .table_bits = 8,
                                           .table = Iq4Nl::traits.table};

    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        return B::as_signed((nibble(block, 4u, group) | (block.u16(2u) >> (group * 2u) & 3u) << 4u) - 32u);
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return split_nibbles<32>(block, 8u, quad);
    }
};

// 2^(e - 128), which is subnormal for the two lowest.
template <class B>
typename B::F32 exponent_scale(Word<B> e) {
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
                                           .table = levels_of<codebooks::doubled_fp4_values, 12>};

    template <class B>
    static typename B::F32 block_scale(const B& block) {
        return exponent_scale<B>(block.u8(0u));
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return split_nibbles<32>(block, 1u, quad);
    }
};

// An unsigned E4M3 scale for each of four groups, then 32 bytes of E2M1 floats. The scales are whole multiples of
// 2^-9, and the levels are doubled. The byte 127, a NaN elsewhere, stands for zero.
struct Nvfp4 {
    static constexpr Format format = Format::nvfp4;
    static constexpr BlockTraits traits = {.block_elements = 64,
                                           .block_bytes = 36,
                                           .group_elements = 16,
                                           .code_bits = 4,
                                           .code_zero = 12,
                                           .group_scale_bits = 18,
                                           .scale_type = BlockTraits::other,
                                           .table_bits = 5,
                                           .table = Mxfp4::traits.table};

    template <class B>
    static typename B::F32 block_scale(const B&) {
        return B::from_bits(std::bit_cast<uint32_t>(0x1p-10f));
    }
    template <class B>
    static typename B::I32 group_scale(const B& block, Place<B> group) {
        const Word<B> byte = block.u8(group), exponent = byte >> 3u & 15u, fraction = byte & 7u;
        const Word<B> scale = B::select(exponent < 1u, fraction, (fraction | 8u) << exponent >> 1u);
        return B::as_signed(B::select((byte ^ 127u) < 1u, 0u, scale));
    }
    template <class B>
    static Word<B> codes(const B& block, Place<B> quad) {
        return split_nibbles<16>(block, 4u, quad);
    }
    static void set_scale(std::byte* block, float scale) {
        for (int group = 0; group < traits.groups(); group++) {
            const float steps = std::abs(scale) * (0x1p10f + 2 * std::to_integer<int>(block[group]));
            const float code = steps < 8 ? steps : 8 * (std::log2(steps) - 2);
            block[group] = static_cast<std::byte>(std::clamp(std::lround(code), 1L, 126L));
        }
    }
};

using Tables = List<Iq4Nl, Iq4Xs, Mxfp4, Nvfp4>;

}  // namespace skiff::blocks
