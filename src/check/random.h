// Test data that is the same on every machine, which <random>'s distributions are not.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "formats/format.h"

namespace skiff::checks {

class Random {
public:
    explicit Random(std::string_view seed);

    uint64_t bits();
    int32_t below(int64_t limit) { return static_cast<int32_t>(bits() % limit); }
    float uniform(float low, float high);

    std::vector<float> uniform(int64_t count, float low, float high);
    std::vector<float> bell(int64_t count, float deviation = 1);  // within 3.5 deviations of zero
    std::vector<float> integers(int64_t count, int least, int most);
    std::vector<int32_t> indices(int64_t count, int64_t limit);
    std::vector<int32_t> permutation(int64_t count);

    // Stored values of about that deviation. Blocks are random bits with finite scales, so they reach every code.
    SharedBytes stored(Format format, int64_t count, float deviation);

private:
    uint64_t state_ = 0;
};

}  // namespace skiff::checks
