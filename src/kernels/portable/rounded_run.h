// Activations rounded to bytes, for integer products with quantized weights.
#pragma once

#include "kernels/portable/matrix.h"

namespace skiff::portable {

// Element i is scale times signed byte i, and `sum` is that of those elements.
struct RoundedRun {
    Four<U32> bytes;
    F32 scale, sum;
};

// The scale also has room for `others`.
inline RoundedRun round_to_bytes(const Run& values, const Run& others = {}) {
    // By their bits a NaN is the largest of all, and so reaches the result.
    U32 largest = std::bit_cast<uint32_t>(0x1p-100f);
    for (const Run* run : {&values, &others})
        for (const F32 value : *run) largest = max(largest, bits_of(value) & 0x7fffffff);
    const F32 scale = float_from_bits(largest) * (1.f / 127), inverse = 1 / scale;
    I32 total = 0;
    const auto four_bytes = [&](int first) {
        U32 word = 0;
        // Floats near 1.5 * 2^23 are spaced by one, so this rounds and leaves the signed byte in the lowest bits.
        for (int i = 0; i < 4; i++) word = (bits_of(fma(values[first + i], inverse, 0x1.8p23f)) & 255) << 8 * i | word;
        total = dot_i8(word, 0x01010101, total);
        return word;
    };
    const Four<U32> bytes = {four_bytes(0), four_bytes(4), four_bytes(8), four_bytes(12)};
    return {bytes, scale, F32(total) * scale};
}

// The weights must have signed levels.
inline F32 add_product(F32 sum, const CodedRun& weights, const RoundedRun& x) {
    I32 dot = 0;
    for (int i = 0; i < 4; i++) dot = dot_i8(weights.levels[i], x.bytes[i], dot);
    sum = fma(weights.scale, F32(dot) * x.scale, sum);
    return weights.zero == 0 && !weights.shift ? sum : fma(weights.offset(), x.sum, sum);
}

}  // namespace skiff::portable
