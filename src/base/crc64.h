#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace skiff {

// CRC-64/XZ. `before` is that of the bytes that precede these.
uint64_t crc64(std::span<const std::byte> bytes, uint64_t before = 0);

}  // namespace skiff
