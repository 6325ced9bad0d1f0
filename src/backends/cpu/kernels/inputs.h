// Activations as products take them: one block of one token. Codes lie within +-127.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace skiff::cpu {
namespace {

// Compares bit patterns, so that NaN wins and reaches the result through the block's scale.
template <int COUNT>
SKIFF_INLINE float largest_magnitude(const float* values) {
    I32 largest = {};
    for (int i = 0; i < COUNT; i += lanes) largest = larger(largest, load<I32>(values + i) & 0x7fffffff);
    return std::bit_cast<float>(largest_lane(largest));
}

SKIFF_INLINE float inverse_or_zero(float scale) { return scale >= 0x1p-126f ? 1 / scale : 0; }

// The code for zero among whole bytes. An input's centring is minus this times the sum of its codes.
constexpr int byte_zero = 128;

struct FloatInput {
    static constexpr int elements = float_block_elements;
    float values[elements];

    SKIFF_INLINE void set(const float* source, int64_t available) {
        if (available >= elements) {
            std::memcpy(values, source, sizeof values);
        } else {
            std::fill(std::copy_n(source, available, values), values + elements, 0.0f);
        }
    }
};

// For groups that have a float scale each. With two DIGITS, a value is scale * (128 * codes[0] + codes[1]).
template <int DIGITS, int ELEMENTS>
struct ShortInput {
    static constexpr int elements = ELEMENTS, digits = DIGITS, digit_bits = 7;
    int8_t codes[DIGITS][elements];
    float scale;
    int32_t sum, centring;

    SKIFF_INLINE void set(const float* source, int64_t) {
        scale = largest_magnitude<elements>(source) / (127 << digit_bits * (DIGITS - 1));
        const float inverse = inverse_or_zero(scale);
        U32 sums = {};
        for (int i = 0; i < elements; i += lanes) {
            U32 rest = round_to_integer(load(source + i) * inverse);
            sums += rest;
            for (int digit = DIGITS - 1; digit > 0; digit--) {
                store_bytes(codes[digit] + i, rest & 127);
                rest = as<U32>(as<I32>(rest) >> digit_bits);
            }
            store_bytes(codes[0] + i, rest);
        }
        sum = static_cast<int32_t>(sum_of_lanes(sums));
        centring = static_cast<int32_t>(-byte_zero * static_cast<uint32_t>(sum));  // NaN gives any sum
    }
};

// For blocks of several groups. One scale for all of them keeps the sum over a block in integers.
struct LongInput {
    static constexpr int elements = 256;
    int8_t codes[elements];
    int16_t sums_of_16[elements / 16];
    int16_t sums_of_32[elements / 32];
    int32_t centrings[elements / 16];
    float scale;
    std::byte padding[12];  // to whole cache lines, which AMX loads much faster

    template <int GROUP>
    SKIFF_INLINE const int16_t* sums() const {
        static_assert(GROUP == 16 || GROUP == 32);
        return GROUP == 16 ? sums_of_16 : sums_of_32;
    }

    SKIFF_INLINE void set(const float* source, int64_t) {
        scale = largest_magnitude<elements>(source) / 127;
        const float inverse = inverse_or_zero(scale);
        for (int group = 0; group < elements / 16; group++) {
            U32 total = {};
            for (int i = 16 * group; i < 16 * (group + 1); i += lanes) {
                const U32 rounded = round_to_integer(load(source + i) * inverse);
                store_bytes(codes + i, rounded);
                total += rounded;
            }
            sums_of_16[group] = static_cast<int16_t>(sum_of_lanes(total));
            centrings[group] = -byte_zero * sums_of_16[group];
        }
        for (int group = 0; group < elements / 32; group++)
            sums_of_32[group] = static_cast<int16_t>(sums_of_16[2 * group] + sums_of_16[2 * group + 1]);
    }
};

template <class Input, int TILE>
void prepare(const float* row, int64_t width, std::byte* first_block) {
    auto* block = reinterpret_cast<Input*>(first_block);
    for (int64_t at = 0; at < width; at += Input::elements, block += TILE) block->set(row + at, width - at);
}

template <class Input, int TILE>
constexpr InputForm input_form = {Input::elements, sizeof(Input), TILE, prepare<Input, TILE>};

}  // namespace
}  // namespace skiff::cpu
