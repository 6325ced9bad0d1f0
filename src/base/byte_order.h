// Numbers in files and in blocks of weights are little-endian, whatever the processor is.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <span>

#include "base/numeric.h"

namespace skiff {

constexpr bool is_big_endian = std::endian::native == std::endian::big;

// Both take any address.
template <class T>
T load_little(const void* source) {
    if constexpr (!is_big_endian) return load_unaligned<T>(source);
    auto bytes = load_unaligned<std::array<std::byte, sizeof(T)>>(source);
    std::reverse(bytes.begin(), bytes.end());
    return std::bit_cast<T>(bytes);
}

template <class T>
void store_little(void* destination, T value) {
    if constexpr (is_big_endian) value = load_little<T>(&value);
    store_unaligned(destination, value);
}

// Turns numbers of `size` bytes from the processor's order to little-endian, or back.
inline void swap_if_big_endian(std::span<std::byte> numbers, size_t size) {
    for (size_t at = 0; is_big_endian && at + size <= numbers.size(); at += size)
        std::reverse(numbers.data() + at, numbers.data() + at + size);
}

template <class T>
void swap_if_big_endian(std::span<T> numbers) {
    swap_if_big_endian(std::as_writable_bytes(numbers), sizeof(T));
}

}  // namespace skiff
