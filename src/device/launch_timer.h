// What a Stream also implements if its kernels may consist of several launches, and it can time each.
#pragma once

#include <string>
#include <vector>

#include "device/plan.h"

namespace skiff {

struct LaunchTime {
    size_t step;  // in the schedule
    std::string name;
    double seconds;
};

class LaunchTimer {
public:
    virtual ~LaunchTimer() = default;

    // As Stream::profile(). Timing keeps a step's launches apart, so they may add up to more than the step takes.
    virtual Result<std::vector<LaunchTime>> profile_launches(Plan& plan, const Bindings& bindings) = 0;
};

}  // namespace skiff
