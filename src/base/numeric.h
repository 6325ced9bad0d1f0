#pragma once

#include <cstdint>
#include <cstring>
#include <optional>

namespace skiff {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

inline std::optional<int64_t> checked_multiply(int64_t a, int64_t b) {
    int64_t product = 0;
    if (__builtin_mul_overflow(a, b, &product)) return std::nullopt;
    return product;
}

// Mapped files promise no alignment: a GGUF may start at any offset of a larger file.
template <class T>
T load_unaligned(const void* source) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class T>
void store_unaligned(void* destination, T value) {
    std::memcpy(destination, &value, sizeof value);
}

}  // namespace skiff
