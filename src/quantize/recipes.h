// For each block format, how its scales are searched and how the result is laid out in bytes.
#pragma once

#include "formats/format.h"
#include "quantize/search.h"

namespace skiff::quantize {

// One block's part of a Solution.
struct SolvedBlock {
    uint16_t scale, minimum;  // f16
    const int32_t *group_scales, *group_minimums;
    const uint8_t* levels;
    const uint16_t* entries;
    const uint8_t* signs;
};

struct Recipe {
    Search search;
    void (*pack)(const SolvedBlock& block, uint8_t* bytes);  // into zeros
};

const Recipe* find_recipe(Format format);

}  // namespace skiff::quantize
