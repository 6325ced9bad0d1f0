// Checks a benchmark's logits against the plain path: the same device with no tuned kernels and no layouts.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "cli/bench/workload.h"

namespace skiff::cli {

// Rounding moves logits by far less than this, even through a 4-bit cache. Unrelated logits give 1.4.
constexpr double gross_logit_error = 0.5;

// The L2 distance relative to the expected row's norm. Each row's mean is removed first: softmax ignores it, and a
// large one would hide any fault.
double relative_error(std::span<const float> actual, std::span<const float> expected);

class PlainLogits {
public:
    // Loads the model again, and passes once over each sequence, however many of its lengths are wanted.
    static Result<PlainLogits> compute(const ModelFile& file, ContextOptions options, std::span<const Timing> timings);

    // The largest relative_error() of a timing that compute() was given.
    double error_of(const Timing& timing) const;

private:
    std::map<int64_t, std::map<int64_t, std::vector<float>>> rows_;  // by sequence, then length
};

}  // namespace skiff::cli
