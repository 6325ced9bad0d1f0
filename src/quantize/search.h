// The search for scales, which is the same for every format.
//
// First each group gets the scale that suits it best. Then a block's scale is chosen so that its groups' integers can
// come near those, each group tries the integers around its own, and the block's scale is fitted to the result.
#pragma once

#include "quantize/rounder.h"

namespace skiff::quantize {

// Tries the scales that put a group's size at `count` levels from `first` to `last`, evenly spaced. With a minimum,
// the size is the range of the values.
struct Scan {
    float first;
    float last;
    int count;
};

// A group's scale is its block's times unit * (code + offset). The default is for blocks of one group.
struct Ladder {
    int lowest = 1;
    int highest = 1;
    float offset = 0;
    float unit = 1;
};

enum class ScaleType { f16, e8m0, e4m3 };

struct Search {
    int group_elements;
    int block_groups = 1;
    Levels levels;
    const Grid* grid = nullptr;  // in place of the levels
    bool has_minimum = false;    // whose ladder is the scale's
    std::vector<Scan> scans;
    int polishes = 0;  // times to round again at the fitted scale
    Ladder ladder;
    ScaleType scale_type = ScaleType::f16;  // those of one byte are for blocks of one group and levels of E2M1
};

// What a batch of groups is stored as.
struct Solution {
    Codes codes;
    LanesOf<int32_t> group_scales, group_minimums;             // on the ladder; a scale of one byte is here too
    std::array<uint16_t, lanes> block_scales, block_minimums;  // f16, by block
};

void search_scales(const Search& search, Rounder& rounder, const Groups& groups, Solution& solution);

// The first stage alone.
Scaling fit_groups(const Search& search, Rounder& rounder, const Groups& groups);

}  // namespace skiff::quantize
