// Times single ops at the sizes of real models, and checks the timed run's results against the f64 reference.
#include <algorithm>
#include <cstdio>
#include <map>

#include "backends/builtin.h"
#include "base/thread_pool.h"
#include "cases.h"
#include "check/judge.h"
#include "check/run.h"

namespace skiff::bench {
namespace {

using namespace checks;

constexpr std::string_view usage = "usage: bench_kernels [-dev NAME] [--filter TEXT]";
constexpr int repeats = 9;

struct Options {
    std::string device, filter;
};

Result<Options> parse_options(const std::vector<std::string>& words) {
    Options options;
    for (size_t i = 0; i < words.size(); i += 2) {
        const bool is_device = words[i] == "-dev" || words[i] == "--device";
        if (!is_device && words[i] != "--filter") return fail("unknown argument '{}'; {}", words[i], usage);
        if (i + 1 == words.size()) return fail("{} needs a value; {}", words[i], usage);
        (is_device ? options.device : options.filter) = words[i + 1];
    }
    return options;
}

// Those with the text in their names, and their baselines.
std::vector<Benchmark> select_benchmarks(std::string_view text) {
    const std::vector<Benchmark> all = all_benchmarks();
    const auto matches = [&](const Benchmark& benchmark) { return benchmark.name.find(text) != std::string::npos; };
    std::vector<Benchmark> selected;
    for (const Benchmark& benchmark : all) {
        const auto needs_it = [&](const Benchmark& other) {
            return matches(other) && other.goal && other.goal->baseline == benchmark.name;
        };
        if (matches(benchmark) || std::ranges::any_of(all, needs_it)) selected.push_back(benchmark);
    }
    return selected;
}

struct Prepared {
    Problem problem;
    Result<std::vector<Outputs>> expected = std::vector<Outputs>();
};

class Session {
public:
    explicit Session(Device& device) : device_(device) {}

    Status measure(const Benchmark& benchmark, const Prepared& prepared) {
        SKIFF_TRY(prepared.expected);
        SKIFF_ASSIGN(const Run run, time_problem(device_, prepared.problem, repeats));
        const Outcome outcome = compare(prepared.problem, run, *prepared.expected);
        if (outcome.verdict != Outcome::passed) return fail("wrong result: {}", outcome.note);

        double& seconds = seconds_[benchmark.name];
        std::string launches;
        for (const StepTime& step : run.times) {
            if (step.op != benchmark.op) continue;
            seconds += step.seconds;
            for (const LaunchTime& launch : step.launches)
                launches += fmt::format("    {:<48}{:>12.1f} µs\n", launch.name, launch.seconds * 1e6);
        }
        if (seconds == 0) return fail("no step is a {}", benchmark.op);
        fmt::print("{:<52}{:>12.1f} µs  error {:.1e}{}{}\n{}", benchmark.name, seconds * 1e6, outcome.error,
                   benchmark.goal ? progress(*benchmark.goal, seconds) : "",
                   benchmark.reading ? progress(*benchmark.reading, seconds) : "", launches);
        return {};
    }

private:
    std::string progress(const Goal& goal, double seconds) const {
        const auto baseline = seconds_.find(goal.baseline);
        if (baseline == seconds_.end()) return "  (its baseline has no time)";
        const double speedup = baseline->second / seconds;
        return fmt::format("  {:.2f} times as fast as '{}': the goal of {:.2f} is {}", speedup, goal.baseline,
                           goal.speedup, speedup >= goal.speedup ? "met" : "MISSED");
    }

    std::string progress(const Reading& reading, double seconds) const {
        const double speed = static_cast<double>(reading.bytes) / seconds;
        std::string text = fmt::format("  {:#.3g} TB/s", speed / 1e12);
        if (device_.description().find("H100") == std::string::npos) return text;
        return fmt::format("{}: the goal of {:.1f} is {}", text, reading.goal_on_h100 / 1e12,
                           speed >= reading.goal_on_h100 ? "met" : "MISSED");
    }

    Device& device_;
    std::map<std::string, double> seconds_;
};

Status run(const std::vector<std::string>& words) {
    SKIFF_ASSIGN(const Options options, parse_options(words));
    const std::vector<Benchmark> benchmarks = select_benchmarks(options.filter);
    if (benchmarks.empty()) return fail("no case has '{}' in its name", options.filter);
    register_builtin_backends();
    SKIFF_ASSIGN(const auto device, open_device(options.device));
    SKIFF_ASSIGN(const auto pool, ThreadPool::create());
    fmt::print("{}: medians of {} runs\n", device->description(), repeats);

    Session session(*device);
    int failures = 0;
    // The reference takes far longer than the kernels, so every core works one out before any is timed.
    for (size_t first = 0; first < benchmarks.size(); first += pool->size()) {
        std::vector<Prepared> batch(std::min<size_t>(pool->size(), benchmarks.size() - first));
        pool->for_each(std::ssize(batch), [&](int64_t i, int) {
            Random random(benchmarks[first + i].name);
            batch[i].problem = benchmarks[first + i].make(random);
            const Outputs& given = batch[i].problem.launches[0].expected;
            if (given.empty())
                batch[i].expected = evaluate(batch[i].problem);
            else
                batch[i].expected = std::vector<Outputs>(1, given);
        });
        for (size_t i = 0; i < batch.size(); i++) {
            if (const Status status = session.measure(benchmarks[first + i], batch[i]); !status) {
                fmt::print("{:<52}FAILED: {}\n", benchmarks[first + i].name, status.error().message);
                failures++;
            }
            std::fflush(stdout);
        }
    }
    if (failures > 0) return fail("{} of {} cases failed", failures, benchmarks.size());
    return {};
}

}  // namespace
}  // namespace skiff::bench

int main(int argc, char** argv) {
    const skiff::Status status = skiff::bench::run({argv + 1, argv + argc});
    if (!status) fmt::print(stderr, "error: {}\n", status.error().message);
    return status ? 0 : 1;
}
