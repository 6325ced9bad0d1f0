#include "base/crc64.h"

#include <array>

#include "base/byte_order.h"

namespace skiff {
namespace {

constexpr uint64_t reflected_polynomial = 0xC96C5795D7870F42;

// Table i has the effect of a byte that i more follow, so that eight bytes are looked up side by side.
constexpr auto tables = [] {
    std::array<std::array<uint64_t, 256>, 8> result = {};
    for (uint64_t byte = 0; byte < 256; byte++) {
        uint64_t crc = byte;
        for (auto& table : result) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * reflected_polynomial;
            table[byte] = crc;
        }
    }
    return result;
}();

}  // namespace

uint64_t crc64(std::span<const std::byte> bytes, uint64_t before) {
    uint64_t crc = ~before;
    for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
        const uint64_t word = crc ^ load_little<uint64_t>(bytes.data());
        crc = 0;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) crc ^= tables[7 - i][word >> 8 * i & 255];
    }
    for (const std::byte byte : bytes) crc = crc >> 8 ^ tables[0][(crc ^ std::to_integer<uint64_t>(byte)) & 255];
    return ~crc;
}

}  // namespace skiff
