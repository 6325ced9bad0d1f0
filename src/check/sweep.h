// The built-in cases, which compare a device with the f64 evaluator. A case's data depends on its name alone.
#pragma once

#include "check/case.h"

namespace skiff::checks {

// Each size includes those before it.
enum class SweepSize {
    small,  // tiny shapes, for an interpreter
    quick,  // for tests
    full,
};

std::vector<Case> sweep_cases(SweepSize size);

}  // namespace skiff::checks
