#include "formats/cache_rounding.h"

#include <algorithm>
#include <cmath>

#include "base/wide_loops.h"
#include "formats/blocks.h"

namespace skiff {
namespace {

using BlockValues = std::span<const float, CacheBlock::size>;
using BlockIntegers = std::array<int, CacheBlock::size>;

// The value of largest magnitude, with its sign; the first one on a tie.
float extreme(BlockValues values) {
    return *std::ranges::max_element(values, [](float a, float b) { return std::abs(a) < std::abs(b); });
}

// Unlike a bare cast, this is defined for NaN and infinities.
int clamp_to_int(float value, float low, float high) { return static_cast<int>(std::min(high, std::max(low, value))); }

float reciprocal_or_zero(float scale) { return scale != 0 ? 1 / scale : 0; }

// One block of a head's guides. Those that are not used are zeros.
struct Guides {
    int count;
    std::array<BlockIntegers, CacheRounding::max_guides> elements = {};

    Guides(std::span<const float> queries, size_t width, size_t column)
        : count(static_cast<int>(std::min<size_t>(queries.size() / width, CacheRounding::max_guides))) {
        float sums[CacheRounding::max_guides][CacheBlock::size] = {};
        for (size_t head = 0, at = column; at < queries.size(); head++, at += width)
            for (int i = 0; i < CacheBlock::size; i++) sums[head % CacheRounding::max_guides][i] += queries[at + i];
        int largest = 0;
        for (const auto& guide : sums)
            for (const float sum : guide) largest = std::max(largest, std::bit_cast<int>(sum) & INT32_MAX);
        constexpr int limit = CacheRounding::guide_limit;
        const float factor = limit * reciprocal_or_zero(std::bit_cast<float>(largest));
        for (int guide = 0; guide < count; guide++)
            for (int i = 0; i < CacheBlock::size; i++)
                elements[guide][i] = clamp_to_int(sums[guide][i] * factor + (limit + 0.5f), 0, 2 * limit) - limit;
    }
};

template <BlockTraits TRAITS>
class NarrowBlock {
public:
    NarrowBlock(BlockValues values, float lift) {
        float lowest = 0, scale;
        if constexpr (TRAITS.has_minimum) {
            lowest = *std::ranges::min_element(values);
            scale = (*std::ranges::max_element(values) - lowest) / rounding.top_code();
        } else {
            scale = extreme(values) / rounding.lowest_level();
        }
        block_ = {float_to_f16(scale), float_to_f16(lowest)};
        const float inverse = reciprocal_or_zero(scale);
        for (int i = 0; i < CacheBlock::size; i++) {
            const int place =
                clamp_to_int(((values[i] - lowest) * inverse + rounding.center()) * rounding.fineness() + lift, 0,
                             rounding.last_place());
            codes_[i] = code_at(place);
            errors_[i] = rounding.place_of(codes_[i]) - place;
        }
    }

    void follow(const Guides& guides) {
        const int plain_weight = CacheRounding::plain_weight * guides.count;
        BlockIntegers weights;
        weights.fill(plain_weight);
        for (const BlockIntegers& guide : guides.elements)
            for (int i = 0; i < CacheBlock::size; i++) weights[i] += guide[i] * guide[i];
        for (int move = 0; move < CacheRounding::moves; move++) {
            BlockIntegers slopes;
            for (int i = 0; i < CacheBlock::size; i++) slopes[i] = plain_weight * errors_[i];
            for (const BlockIntegers& guide : guides.elements) {
                int product = 0;
                for (int i = 0; i < CacheBlock::size; i++) product += guide[i] * errors_[i];
                for (int i = 0; i < CacheBlock::size; i++) slopes[i] += product * guide[i];
            }
            if (!move_best(slopes, weights)) return;
        }
    }

    void write(std::byte* stored) {
        std::ranges::copy(codes_, block_.codes.begin());
        block_.write(TRAITS, stored);
    }

private:
    static constexpr CacheRounding rounding = {TRAITS};

    static int code_at(int place) {
        if constexpr (!TRAITS.has_table()) return std::min(place / rounding.fineness(), rounding.top_code());
        int code = 0;
        for (int next = 1; next <= rounding.top_code(); next++) code += place >= rounding.first_place_of(next);
        return code;
    }

    bool move_best(const BlockIntegers& slopes, const BlockIntegers& weights) {
        BlockIntegers neighbours, steps;
        int best = 0;
        for (int i = 0; i < CacheBlock::size; i++) {
            neighbours[i] = std::min(std::max(codes_[i] + (slopes[i] > 0 ? -1 : 1), 0), rounding.top_code());
            steps[i] = rounding.place_of(neighbours[i]) - rounding.place_of(codes_[i]);
            const int gain = (2 * std::abs(slopes[i]) - std::abs(steps[i]) * weights[i]) * (steps[i] != 0);
            best = std::max(best, (gain >> CacheRounding::ignored_gain_bits) * CacheBlock::size + i);
        }
        if (best < CacheBlock::size) return false;
        for (int i = 0; i < CacheBlock::size; i++) {
            const int moves = -(i == best % CacheBlock::size);
            codes_[i] += (neighbours[i] - codes_[i]) & moves;
            errors_[i] += steps[i] & moves;
        }
        return true;
    }

    CacheBlock block_;
    BlockIntegers codes_, errors_;
};

void encode_bytes(BlockValues values, std::byte* stored) {
    const float scale = std::abs(extreme(values)) / 127, inverse = reciprocal_or_zero(scale);
    CacheBlock block = {float_to_f16(scale)};
    for (int i = 0; i < CacheBlock::size; i++)
        block.codes[i] = clamp_to_int(std::round(values[i] * inverse), -127, 127) + 128;
    block.write(blocks::Q80::traits, stored);
}

template <BlockTraits TRAITS>
SKIFF_WIDE_LOOPS void encode_blocks(std::span<const float> head, std::span<const float> queries, std::byte* stored) {
    for (size_t at = 0; at < head.size(); at += CacheBlock::size, stored += TRAITS.block_bytes) {
        const BlockValues values = head.subspan(at).first<CacheBlock::size>();
        if constexpr (TRAITS.code_bits == 8) {
            encode_bytes(values, stored);
        } else {
            NarrowBlock<TRAITS> block(values, queries.empty() ? 0 : CacheRounding::guided_lift);
            if (!queries.empty()) block.follow(Guides(queries, head.size(), at));
            block.write(stored);
        }
    }
}

}  // namespace

void encode_head(Format format, std::span<const float> head, std::span<const float> queries, std::byte* stored) {
    if (!is_quantized(format)) return encode(format, head, stored);
    SKIFF_ASSERT(can_encode(format) && head.size() % CacheBlock::size == 0);
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        if constexpr (CacheBlock::suits(Accessor::traits)) encode_blocks<Accessor::traits>(head, queries, stored);
    });
}

}  // namespace skiff
