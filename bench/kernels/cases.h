// What bench_kernels measures.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "check/problem.h"
#include "check/random.h"

namespace skiff::bench {

struct Goal {
    std::string baseline;  // the name of an earlier case
    double speedup;        // the least that meets it; below 1 for a case that may be that much slower
};

struct Benchmark {
    std::string name;
    std::string_view op;  // only the steps of this op count
    // A problem with one launch, which must give the same result when it is repeated.
    std::function<checks::Problem(checks::Random&)> make;
    std::optional<Goal> goal;
};

std::vector<Benchmark> all_benchmarks();

}  // namespace skiff::bench
