// Searches for the sizes that make the portable kernels fastest on a device.
#pragma once

#include "check/case.h"
#include "check/problem.h"
#include "check/random.h"
#include "device/tuning.h"

namespace skiff::checks {

struct Workload {
    std::function<Problem(Random&)> make;
    bool is_timed = true;  // the others have awkward shapes, and are only checked
};

// What a parameter is judged on: the shapes of common models, or for a software device small ones.
std::vector<Workload> workloads_for(const TuningParameter& parameter, bool small);

struct Trial {
    std::string_view parameter;
    int value;
    // The geometric mean of its speeds over those with the parameter at zero, or why it is ruled out.
    Result<double> speedup;
};

using WorkloadsFor = std::function<std::vector<Workload>(const TuningParameter&)>;

// Settles one parameter after another. A value counts only if the very runs that were timed agree with the f64
// reference, and wins only by more than noise. The device must be Tunable.
Result<Tuning> tune(Device& device, const WorkloadsFor& workloads, const std::function<Status(const Trial&)>& report);

}  // namespace skiff::checks
