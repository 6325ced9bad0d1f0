#include "check/case.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <system_error>
#include <thread>

#include "check/random.h"

namespace skiff::checks {
namespace {

Outcome run_case(const Case& test, Device& device) {
    try {
        return test.run(device);
    } catch (const std::bad_alloc&) {
        return Outcome::of_error(fail("out of memory"));
    }
}

size_t end_of_group(const std::vector<Case>& cases, size_t first) {
    size_t end = first + 1;
    while (end < cases.size() && !cases[first].group.empty() && cases[end].group == cases[first].group) end++;
    return end;
}

}  // namespace

Outcome Outcome::measured(double error, double tolerance) {
    return {error <= tolerance ? passed : failed, error, tolerance};
}
Outcome Outcome::of_error(Error error) { return {failed, NAN, 0, {}, std::move(error.message)}; }
Outcome Outcome::not_supported(std::string reason) { return {unsupported, NAN, 0, {}, std::move(reason)}; }

std::string describe(const Case& test, const Outcome& outcome) {
    constexpr const char* verdicts[] = {"ok", "FAILED", "unsupported"};
    std::string line = fmt::format("{:<6} {}", verdicts[outcome.verdict], test.name);
    if (!std::isnan(outcome.error))
        line = fmt::format("{:<66} error {:.1e}  tolerance {:.1e}", line, outcome.error, outcome.tolerance);
    for (size_t i = 0; i < outcome.kernels.size(); i++) line += (i ? ", " : "  ") + outcome.kernels[i];
    if (!outcome.note.empty()) line += "  (" + outcome.note + ")";
    return line;
}

std::vector<Case> filter_cases(std::vector<Case> cases, std::string_view text) {
    std::erase_if(cases, [&](const Case& test) { return test.name.find(text) == std::string::npos; });
    return cases;
}

std::vector<Case> share_of(std::vector<Case> cases, int number, int count) {
    std::erase_if(cases, [&](const Case& test) {
        return Random(test.group.empty() ? test.name : test.group).below(count) != number - 1;
    });
    return cases;
}

Result<Tally> run_cases(const std::vector<Case>& cases, const OpenDevice& open, int jobs, const Report& report) {
    std::mutex mutex;
    size_t next = 0;
    Tally tally;
    Status status;
    const auto work = [&] {
        const auto device = open();
        std::unique_lock lock(mutex);
        if (!device) status = device.error();
        for (size_t own = 0, end = 0; status && (own < end || next < cases.size());) {
            if (own == end) {
                own = next;
                next = end = end_of_group(cases, own);
            }
            const Case& test = cases[own++];
            lock.unlock();
            const Outcome outcome = run_case(test, **device);
            lock.lock();
            if (outcome.verdict == Outcome::passed) tally.passed++;
            if (outcome.verdict == Outcome::failed) tally.failed++;
            if (outcome.verdict == Outcome::unsupported) tally.unsupported++;
            if (status) status = report(test, outcome);
        }
    };
    std::vector<std::jthread> threads;
    try {
        while (std::ssize(threads) + 1 < std::min<int64_t>(jobs, std::ssize(cases))) threads.emplace_back(work);
    } catch (const std::system_error& error) {
        const std::lock_guard lock(mutex);
        status = fail("cannot start {} threads: {}", jobs, error.what());
    }
    work();
    threads.clear();
    SKIFF_TRY(status);
    return tally;
}

}  // namespace skiff::checks
