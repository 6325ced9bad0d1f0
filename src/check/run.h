// Runs a problem on a device, in memory that shows stray reads and writes.
#pragma once

#include <string>

#include "check/evaluate.h"

namespace skiff::checks {

// All ones is NaN in every float format, and -1 as an index.
constexpr std::byte poison{0xff};

struct Run {
    std::vector<Outputs> outputs;      // by launch
    std::vector<std::string> kernels;  // each name once
};

// Outputs, the workspace and input rows past the real count are poisoned before each launch, and the parts of a
// cache that nothing was written to hold `spare`. A write past an output's real rows or the workspace is an error.
Result<Run> run_problem(Device& device, const Problem& problem, std::byte spare = poison);

// Fails if the device cannot give addresses to the problem's vast inputs, which are mostly never touched.
Status check_room(Device& device, const Problem& problem);

}  // namespace skiff::checks
