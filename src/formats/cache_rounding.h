// How a cache's values are rounded to codes of four or five bits. Every device takes these steps, and since all but
// the first are on integers, it gets the same bits in whatever order it sums.
//
// A value is first placed on a fine scale, and takes the code whose place is nearest.
//
// Attention sees a key's error e only through q . e, and a head's queries point in much the same few directions for
// hundreds of tokens. So a key may be *guided* by the queries of its own token. Each block then lowers
//
//     plain_weight * guides * |e|^2 + sum over the guides u of (u . e)^2
//
// by moving, `moves` times, the one code that gains most to its neighbour. Guide g is the sum of every max_guides-th
// query that reads the key, from the g-th on. In each block the guides are scaled to integers within +-guide_limit.
#pragma once

#include "formats/cache_block.h"

namespace skiff {

struct CacheRounding {
    static constexpr int max_guides = 4, guide_limit = 31, plain_weight = 256, moves = 3;
    // Gains are compared without their lowest bits, which leaves room in an f32 for the element's number.
    static constexpr int ignored_gain_bits = 6;

    // Added to a guided value's place. A block's extremes lie exactly between two places, where the last bit of the
    // device's arithmetic would choose.
    static constexpr float guided_lift = 0.25f;

    BlockTraits traits;

    constexpr int top_code() const { return (1 << traits.code_bits) - 1; }
    // Without a minimum, the value of largest magnitude takes this level, the one without a mirror image.
    constexpr int lowest_level() const { return traits.level(0) - traits.code_zero; }

    // A value's place is the whole part of (value in units of the scale + center) * fineness, at most last_place.
    constexpr float center() const { return static_cast<float>(traits.code_zero) + 0.5f; }
    constexpr int fineness() const { return traits.has_table() ? 4 : 64; }
    constexpr int last_place() const { return ((1 << traits.level_bits()) + 1) * fineness(); }
    constexpr int place_of(int code) const { return traits.level(code) * fineness() + fineness() / 2; }
    constexpr int first_place_of(int code) const { return (place_of(code - 1) + place_of(code)) / 2; }
};

// Eight bits are fine enough without.
inline bool takes_guides(Format format) {
    const std::optional<BlockTraits> traits = block_traits(format);
    return traits && CacheBlock::suits(*traits) && traits->code_bits < 8;
}

// As encode(), for one head. `queries` are those that read it, one after another. With none it is not guided.
void encode_head(Format format, std::span<const float> head, std::span<const float> queries, std::byte* stored);

}  // namespace skiff
