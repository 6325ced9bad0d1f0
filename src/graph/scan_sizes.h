#pragma once

#include "graph/ops.h"

namespace skiff {

// The sizes of a StateScan that has passed its check.
struct ScanSizes {
    int64_t heads, groups, value_size, key_size;
    int64_t gates, steps, rates;  // for each head
    bool cycle_groups;

    ScanSizes(const op::StateScan& scan, Inputs inputs);

    int64_t head_elements() const { return value_size * key_size; }
    bool decays_by_column() const { return steps > 1 || rates > 1; }
    template <class Integer>
    Integer group_of(Integer head) const {
        return cycle_groups ? head % groups : head / (heads / groups);
    }
};

}  // namespace skiff
