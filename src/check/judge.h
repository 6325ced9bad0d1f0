// Decides whether a device's results are right.
#pragma once

#include "check/case.h"
#include "check/problem.h"

namespace skiff::checks {

constexpr double f32_tolerance = 1e-5;
constexpr double f16_tolerance = 3e-3;
constexpr double quantized_tolerance = 1e-2;

// For products and attention. It allows for the other operand being rounded too: to f16 beside f16, to bf16 beside
// bf16, and to 8 bits beside a block format.
double tolerance_for(Format format);

// |got - want| / |want| in the L2 norm. Infinities must match and stay out of the norm. NaN, or anything but zeros
// where all should be zero, gives infinity.
double relative_error(std::span<const float> got, std::span<const float> want);

enum class Rows {
    ignored,
    // Each row of the last axis must also be within a few tolerances, so that one bad row cannot hide among many.
    checked,
};

// Runs the problem, and compares each output of each launch with what it expects, or else with the evaluator.
Outcome judge(Device& device, const Problem& problem, Rows rows = Rows::checked);

}  // namespace skiff::checks
