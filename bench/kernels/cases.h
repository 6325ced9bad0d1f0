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

// For a case whose time is set by the weights that it reads.
struct Reading {
    int64_t bytes;        // as a file stores them
    double goal_on_h100;  // bytes a second
};

struct Benchmark {
    std::string name;
    std::string_view op;  // only the steps of this op count
    // A problem with one launch, which must give the same result when it is repeated.
    std::function<checks::Problem(checks::Random&)> make;
    std::optional<Goal> goal;
    std::optional<Reading> reading;
};

void add_matvecs(std::vector<Benchmark>& list);
void add_experts(std::vector<Benchmark>& list);
void add_convolutions(std::vector<Benchmark>& list);

std::vector<Benchmark> all_benchmarks();

}  // namespace skiff::bench
