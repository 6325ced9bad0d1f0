// The codebook of a format whose traits have a grid, for kernels that look entries up in their own way.
#pragma once

#include <vector>

#include "formats/format.h"

namespace skiff {

// What stands beside the indices. Signs are given for each octet.
enum class GridSigns {
    all,          // a bit for each value, set for a negative one
    even,         // seven such bits; the eighth makes their count even
    octet_shift,  // one bit: the values are eight times the entry's, plus one if it is clear and minus one if set
    group_shift,  // the same, with one bit for the whole group
};

// A level less its zero is an entry's value with its sign or shift. A group's scale is odd.
struct Grid {
    int entry_elements;
    std::vector<int> values;  // of one entry after another; the entries are a power of two
    GridSigns signs;

    int entries() const { return static_cast<int>(values.size()) / entry_elements; }
    bool is_shifted() const { return signs == GridSigns::octet_shift || signs == GridSigns::group_shift; }
};

// Null for a format that has none.
const Grid* find_grid(Format format);

}  // namespace skiff
