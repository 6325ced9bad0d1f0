// A block of a quantized cache, taken apart, for rounding into it.
#pragma once

#include <array>

#include "formats/format.h"

namespace skiff {

// In GGUF's layout it is the scale, the offset if the format has a minimum, a word of fifth bits if the codes have
// five, and then either signed bytes, or nibbles with the block's first half in the low ones.
struct CacheBlock {
    static constexpr int size = 32;

    uint16_t scale = 0, offset = 0;        // the bits of an f16 each
    std::array<uint8_t, size> codes = {};  // before the format's code_zero is subtracted

    static constexpr bool suits(const BlockTraits& traits) {
        return traits.block_elements == size && traits.groups() == 1 && traits.scale_type == BlockTraits::f16;
    }
    static constexpr int header_bytes(const BlockTraits& traits) { return traits.has_minimum ? 4 : 2; }

    void write(const BlockTraits& traits, std::byte* plain) const {
        const auto put = [&](int bits) { *plain++ = static_cast<std::byte>(bits); };
        put(scale), put(scale >> 8);
        if (traits.has_minimum) put(offset), put(offset >> 8);
        for (int first = 0; traits.code_bits == 5 && first < size; first += 8) {
            int fifth_bits = 0;
            for (int i = 0; i < 8; i++) fifth_bits |= codes[first + i] >> 4 << i;
            put(fifth_bits);
        }
        if (traits.code_bits == 8)
            for (const uint8_t code : codes) put(code ^ 128);
        else
            for (int i = 0; i < size / 2; i++) put((codes[i] & 15) | codes[i + size / 2] << 4);
    }
};

}  // namespace skiff
