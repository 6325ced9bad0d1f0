// Storage types: what they are called, how large they are, and conversion to and from f32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "base/result.h"

namespace skiff {

// The values are GGUF's type ids. Files may hold other ids, for which find_format() also gives name and size.
enum class Format : uint32_t {
    f32 = 0,
    f16 = 1,
    q4_0 = 2,
    q4_1 = 3,
    q5_0 = 6,
    q5_1 = 7,
    q8_0 = 8,
    q2_k = 10,
    q3_k = 11,
    q4_k = 12,
    q5_k = 13,
    q6_k = 14,
    iq2_xxs = 16,
    iq2_xs = 17,
    iq3_xxs = 18,
    iq1_s = 19,
    iq4_nl = 20,
    iq3_s = 21,
    iq2_s = 22,
    iq4_xs = 23,
    i32 = 26,
    iq1_m = 29,
    bf16 = 30,
    tq1_0 = 34,
    tq2_0 = 35,
    mxfp4 = 39,
    nvfp4 = 40,
    q1_0 = 41,
    q2_0 = 42,
};

struct FormatInfo {
    Format format;
    std::string_view name;  // as llama.cpp spells it: "q4_K"
    int block_elements;
    int block_bytes;
};

// Every type that GGUF defines, whether or not Skiff decodes it.
std::span<const FormatInfo> all_formats();
const FormatInfo* find_format(uint32_t id);
const FormatInfo* find_format(std::string_view name);  // in any letter case
const FormatInfo& info(Format format);

inline bool is_quantized(Format format) { return info(format).block_elements > 1; }
bool can_decode(Format format);
bool can_encode(Format format);

// The size of `elements` values, a whole number of blocks.
int64_t stored_bytes(Format format, int64_t elements);

// Both need a whole number of blocks, and a format that can_decode() or can_encode().
void decode(Format format, const std::byte* stored, std::span<float> values);
void encode(Format format, std::span<const float> values, std::byte* stored);

// How a block format's values are built from integers. The elements of a block fall into equal groups, and
//
//     value = block_scale * group_scale * (level - code_zero) - block_minimum * group_minimum
//
// where the block's factors are floats and the others are integers. An element's level is its code, or with a table
// the code's entry. Kernels are written against this, not against a format's name.
struct BlockTraits {
    int block_elements;
    int block_bytes;
    int group_elements;
    int code_bits;  // codes are unsigned
    int code_zero;
    bool has_minimum;
    int group_scale_bits;  // 0: every group scale is 1
    bool signed_group_scales;
    int group_minimum_bits;  // 0: every group minimum is 1; they are unsigned
    enum ScaleType {
        f16,       // as a minimum always is
        exponent,  // a byte e that stands for 2^(e - 128)
        other,     // only the accessor knows
    } scale_type;
    int scale_at;                   // in bytes
    bool has_grid;                  // codes come from a codebook, so they take less room than code_bits says
    int table_bits;                 // of its entries; 0: there is no table
    std::array<uint8_t, 16> table;  // for codes of up to four bits

    constexpr bool has_table() const { return table_bits > 0; }
    constexpr int level_bits() const { return has_table() ? table_bits : code_bits; }
    constexpr int level(uint32_t code) const { return has_table() ? table[code] : static_cast<int>(code); }
    constexpr int scale_bytes() const { return scale_type == f16 ? 2 : 1; }
    constexpr int groups() const { return block_elements / group_elements; }
};

// Set for the quantized formats that Skiff decodes.
std::optional<BlockTraits> block_traits(Format format);

}  // namespace skiff
