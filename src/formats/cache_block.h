// A block of a quantized cache, taken apart, for moving it between layouts without rounding it again.
#pragma once

#include <array>

#include "base/byte_order.h"
#include "formats/format.h"

namespace skiff {

struct CacheBlock {
    static constexpr int size = 32;

    uint16_t scale = 0;                    // the bits of an f16
    std::array<uint8_t, size> codes = {};  // before the format's code_zero is subtracted

    // `format` is q4_0 or q8_0.
    static CacheBlock read(Format format, const std::byte* plain) {
        CacheBlock block = {load_little<uint16_t>(plain)};
        const auto byte = [&](int at) { return std::to_integer<int>(plain[sizeof scale + at]); };
        for (int i = 0; i < size; i++)
            block.codes[i] = format == Format::q8_0 ? byte(i) ^ 128 : byte(i % 16) >> i / 16 * 4 & 15;
        return block;
    }

    void write(Format format, std::byte* plain) const {
        store_little(plain, scale);
        std::byte* bytes = plain + sizeof scale;
        if (format == Format::q8_0)
            for (int i = 0; i < size; i++) bytes[i] = static_cast<std::byte>(codes[i] ^ 128);
        else
            for (int i = 0; i < 16; i++) bytes[i] = static_cast<std::byte>(codes[i] | codes[i + 16] << 4);
    }
};

}  // namespace skiff
