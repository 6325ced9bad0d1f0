#include "check/random.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/byte_order.h"
#include "formats/blocks.h"

namespace skiff::checks {
namespace {

// A reader that only notes which f16 an accessor asks for.
struct FieldFinder {
    using F32 = float;
    uint32_t* offset;
    F32 f16(uint32_t at) const { return *offset = at, 1; }
};

// Scales are near `typical`, and with no `random` equal to it.
template <class Accessor>
void set_scales(Random* random, std::span<std::byte> blocks, float typical) {
    constexpr BlockTraits traits = Accessor::traits;
    const auto near = [&](float value, float spread) {
        return random ? value * random->uniform(1 - spread, 1 + spread) : value;
    };
    for (size_t at = 0; at < blocks.size(); at += traits.block_bytes) {
        float scale = near(typical, 0.5f);
        if (!traits.has_minimum && traits.scale_type != BlockTraits::exponent && random && random->below(2))
            scale = -scale;
        if constexpr (traits.scale_type == BlockTraits::exponent)
            blocks[at] = static_cast<std::byte>(std::clamp(128 + std::ilogb(1.33f * scale), 0, 254));
        else if constexpr (traits.scale_type == BlockTraits::other)
            Accessor::set_scale(&blocks[at], scale);
        else
            store_little(&blocks[at + traits.scale_at], float_to_f16(scale));
        if constexpr (traits.has_minimum) {
            // A minimum near the middle code centres the values, as an encoder would.
            uint32_t minimum_at = 0;
            const float sign = Accessor::block_minimum(FieldFinder{&minimum_at});
            const float middle = ((1 << traits.code_bits) - 1) / 2.0f;
            store_little(&blocks[at + minimum_at], float_to_f16(sign * scale * near(middle, 0.15f)));
        }
    }
}

void fill(Random& random, std::span<std::byte> bytes) {
    for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
        uint64_t word = 0;
        store_little(&word, random.bits());
        std::memcpy(&bytes[at], &word, std::min(sizeof word, bytes.size() - at));
    }
}

// That of random blocks, for each unit of their scale.
template <class Accessor>
float measure_deviation() {
    constexpr float scale = 0x1p-6f;
    std::vector<float> values(1 << 14);
    std::vector<std::byte> bytes(stored_bytes(Accessor::format, std::ssize(values)));
    Random random("deviation");
    fill(random, bytes);
    set_scales<Accessor>(nullptr, bytes, scale);
    decode(Accessor::format, bytes.data(), values);
    return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0f) / values.size()) / scale;
}

}  // namespace

Random::Random(std::string_view seed) {
    for (const char letter : seed) state_ = bits() ^ static_cast<uint8_t>(letter);
}

// SplitMix64.
uint64_t Random::bits() {
    uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

float Random::uniform(float low, float high) {
    return low + (high - low) * (static_cast<int32_t>(bits() >> 40) * 0x1p-24f);
}

std::vector<float> Random::uniform(int64_t count, float low, float high) {
    std::vector<float> values(count);
    for (float& value : values) value = uniform(low, high);
    return values;
}

// The sum of four uniform values.
std::vector<float> Random::bell(int64_t count, float deviation) {
    const float step = deviation * std::sqrt(3.0f) / 0x10000;
    std::vector<float> values(count);
    for (float& value : values) {
        const uint64_t word = bits();
        const auto sum =
            static_cast<int32_t>((word & 0xffff) + (word >> 16 & 0xffff) + (word >> 32 & 0xffff) + (word >> 48));
        value = (sum - 2 * 0xffff) * step;
    }
    return values;
}

std::vector<float> Random::integers(int64_t count, int least, int most) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(least + below(most - least + 1));
    return values;
}

std::vector<int32_t> Random::indices(int64_t count, int64_t limit) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = below(limit);
    return values;
}

std::vector<int32_t> Random::permutation(int64_t count) {
    std::vector<int32_t> values(count);
    std::iota(values.begin(), values.end(), 0);
    for (int64_t i = count - 1; i > 0; i--) std::swap(values[i], values[below(i + 1)]);
    return values;
}

SharedBytes Random::stored(Format format, int64_t count, float deviation) {
    std::vector<std::byte> bytes(stored_bytes(format, count));
    if (!is_quantized(format)) {
        encode(format, bell(count, deviation), bytes.data());
        return SharedBytes::adopt(std::move(bytes));
    }
    fill(*this, bytes);
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        static const float unit_deviation = measure_deviation<Accessor>();
        set_scales<Accessor>(this, bytes, deviation / unit_deviation);
    });
    return SharedBytes::adopt(std::move(bytes));
}

}  // namespace skiff::checks
