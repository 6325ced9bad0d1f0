// The reader of one block in memory, and every header that accessors use.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "base/byte_order.h"
#include "formats/codebooks.h"
#include "formats/format.h"
#include "formats/half.h"

namespace skiff {

struct HostBlock {
    using U32 = uint32_t;
    using I32 = int32_t;
    using F32 = float;
    using Place = uint32_t;

    const std::byte* bytes;

    U32 u8(U32 at) const { return load_little<uint8_t>(bytes + at); }
    U32 u16(U32 at) const { return load_little<uint16_t>(bytes + at); }
    I32 i8(U32 at) const { return load_little<int8_t>(bytes + at); }
    F32 f16(U32 at) const { return f16_to_float(load_little<uint16_t>(bytes + at)); }
    U32 u32(U32 at) const { return load_little<uint32_t>(bytes + at); }
    static U32 entry(std::span<const uint32_t> words, U32 index) { return words[index]; }
    static U32 select(bool condition, U32 a, U32 b) { return condition ? a : b; }
    static I32 as_signed(U32 value) { return static_cast<I32>(value); }
    static F32 from_bits(U32 bits) { return std::bit_cast<F32>(bits); }
    static F32 from_f16_bits(U32 bits) { return f16_to_float(bits); }
};

}  // namespace skiff
