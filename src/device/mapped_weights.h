// What a Device also implements if it can run weights from the files that they are mapped from.
#pragma once

#include <cstdint>

namespace skiff {

// Bytes of the device's own memory.
struct WeightBudget {
    int64_t matrices = INT64_MAX;
    int64_t experts = INT64_MAX;
};

class MappedWeights {
public:
    virtual ~MappedWeights() = default;

    // From now on, load() copies weights until the budget is spent. It leaves the rest in their files if they lie in
    // one, and the system reads them as they are used. Results are the same either way.
    virtual void set_weight_budget(const WeightBudget& budget) = 0;
};

}  // namespace skiff
