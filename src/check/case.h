// Named checks, and running many of them.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "device/registry.h"

namespace skiff::checks {

struct Outcome {
    enum Verdict { passed, failed, unsupported } verdict;
    double error = 0;  // relative L2; NaN when there was nothing to measure
    double tolerance = 0;
    std::vector<std::string> kernels;
    std::string note;  // where it went wrong, why it could not run, or what was changed to run it

    static Outcome measured(double error, double tolerance);
    static Outcome of_error(Error error);
    static Outcome not_supported(std::string reason);
};

struct Case {
    std::string name;
    std::function<Outcome(Device&)> run;
    std::string group;  // neighbours that name the same one need the same kernels
};

// One line for a report.
std::string describe(const Case& test, const Outcome& outcome);

// Keeps the cases whose names contain `text`.
std::vector<Case> filter_cases(std::vector<Case> cases, std::string_view text);

// Part `number`, from 1, of `count` parts that together have every case once. Groups stay whole, and go to parts as if
// at random.
std::vector<Case> share_of(std::vector<Case> cases, int number, int count);

struct Tally {
    int passed = 0;
    int failed = 0;
    int unsupported = 0;
};

using OpenDevice = std::function<Result<std::unique_ptr<Device>>()>;
using Report = std::function<Status(const Case&, const Outcome&)>;

// Spreads the cases over `jobs` threads, each with a device of its own, a group at a time. `report` hears of each case
// as it ends, from one thread at a time. Only a device that does not open, or an error from `report`, ends the run
// early.
Result<Tally> run_cases(const std::vector<Case>& cases, const OpenDevice& open, int jobs, const Report& report);

}  // namespace skiff::checks
