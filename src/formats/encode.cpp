#include <algorithm>
#include <cmath>

#include "base/byte_order.h"
#include "formats/blocks.h"

namespace skiff {
namespace {

constexpr int block_elements = 32;

// The value of largest magnitude, with its sign; the first one on a tie.
float extreme(const float* values) {
    return *std::max_element(values, values + block_elements,
                             [](float a, float b) { return std::abs(a) < std::abs(b); });
}

// Unlike a bare cast, this is defined for NaN and infinities.
int clamp_to_int(float value, float low, float high) { return static_cast<int>(std::min(high, std::max(low, value))); }

float reciprocal_or_zero(float scale) { return scale != 0 ? 1 / scale : 0; }

template <class Accessor>
concept HasEncoder = requires { &Accessor::encode; };

}  // namespace

// The extreme value takes the code -8, the one without a mirror image.
void blocks::Q40::encode(const float* values, std::byte* block) {
    const float scale = extreme(values) / -8, inverse = reciprocal_or_zero(scale);
    const auto code = [&](int i) { return clamp_to_int(values[i] * inverse + 8.5f, 0, 15); };
    store_little(block, float_to_f16(scale));
    for (int i = 0; i < 16; i++) block[2 + i] = static_cast<std::byte>(code(i) | code(i + 16) << 4);
}

void blocks::Q80::encode(const float* values, std::byte* block) {
    const float scale = std::abs(extreme(values)) / 127, inverse = reciprocal_or_zero(scale);
    store_little(block, float_to_f16(scale));
    for (int i = 0; i < block_elements; i++)
        store_little<int8_t>(block + 2 + i, clamp_to_int(std::round(values[i] * inverse), -127, 127));
}

bool can_encode(Format format) {
    bool found = can_decode(format);
    blocks::All::visit(format, [&]<class Accessor>(Accessor) { found = HasEncoder<Accessor>; });
    return found;
}

void encode(Format format, std::span<const float> values, std::byte* stored) {
    SKIFF_ASSERT(can_encode(format) && values.size() % info(format).block_elements == 0);
    if (format == Format::f32) {
        for (size_t i = 0; i < values.size(); i++) store_unaligned(stored + 4 * i, values[i]);
    } else if (format == Format::f16) {
        for (size_t i = 0; i < values.size(); i++) store_little(stored + 2 * i, float_to_f16(values[i]));
    } else if (format == Format::bf16) {
        for (size_t i = 0; i < values.size(); i++) store_little(stored + 2 * i, float_to_bf16(values[i]));
    } else {
        blocks::All::visit(format, [&]<class Accessor>(Accessor) {
            if constexpr (HasEncoder<Accessor>) {
                for (size_t at = 0; at < values.size(); at += Accessor::traits.block_elements) {
                    Accessor::encode(&values[at], stored);
                    stored += Accessor::traits.block_bytes;
                }
            }
        });
    }
}

}  // namespace skiff
