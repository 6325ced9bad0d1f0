// Runs a problem on a device, in memory that shows stray reads and writes.
#pragma once

#include <string>

#include "check/case.h"
#include "check/evaluate.h"
#include "device/launch_timer.h"

namespace skiff::checks {

// All ones is NaN in every float format, and -1 as an index.
constexpr std::byte poison{0xff};
// For the real rows of an integer output, where -1 may be the right result.
constexpr std::byte integer_poison{0x80};

struct StepTime {
    std::string_view op;
    double seconds;
    std::vector<LaunchTime> launches;  // if it has several, and the device can time them
};

struct Run {
    std::vector<Outputs> outputs;      // by launch
    std::vector<std::string> kernels;  // each name once
    std::vector<StepTime> times;       // of the last launch, from time_problem()
};

// Outputs, the workspace and input rows past the real count are poisoned before each launch, and the parts of a
// cache that nothing was written to hold `spare`. A write past an output's real rows or the workspace is an error.
Result<Run> run_problem(Device& device, const Problem& problem, std::byte spare = poison);
// The same, with each launch repeated for the median of its steps' times. The outputs are those of a timed run.
Result<Run> time_problem(Device& device, const Problem& problem, int repeats);

// Judges a run, as judge() does. `expected` is by launch.
Outcome compare(const Problem& problem, const Run& run, const std::vector<Outputs>& expected);

// Fails if the device cannot give addresses to the problem's vast inputs, which are mostly never touched.
Status check_room(Device& device, const Problem& problem);

}  // namespace skiff::checks
