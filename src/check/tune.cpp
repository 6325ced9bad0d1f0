#include "check/tune.h"

#include <cmath>

#include "check/attention_problem.h"
#include "check/run.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

constexpr int timed_repeats = 15;
constexpr double least_speedup = 1.03;

Workload attention_workload(const AttentionSetup& setup, int64_t tokens, int64_t length, bool is_timed = true) {
    return {[=](Random& random) {
                Sequence sequence = random_sequence(setup, tokens, length, random);
                mark_edges(setup, sequence);
                return attention_problem(setup, {{std::move(sequence)}}, random);
            },
            is_timed};
}

Workload product_workload(Format format, int64_t rows, int64_t width, int32_t tokens, bool is_timed = true) {
    return {[=](Random& random) {
                Problem problem = token_problem(tokens, tolerance_for(format));
                const Value x = problem.step_input(Format::f32, {Symbol::tokens, width});
                const SharedBytes weight = random.stored(format, rows * width, 1);
                problem.graph.add_output(
                    problem.graph.matmul(x, problem.constant(format, {rows, width}, weight, Use::matrix)));
                problem.add_launch({tokens});
                problem.feed(x, random.uniform(tokens * width, -1, 1));
                return problem;
            },
            is_timed};
}

// A parameter's workloads, each with its right results.
class Course {
public:
    static Result<Course> create(const std::vector<Workload>& workloads) {
        Course course;
        for (const Workload& workload : workloads) {
            Random random("tune");
            Problem problem = workload.make(random);
            SKIFF_ASSIGN(std::vector<Outputs> expected, evaluate(problem));
            course.legs_.push_back({std::move(problem), std::move(expected), workload.is_timed});
        }
        return course;
    }

    // The geometric mean of the timed workloads' seconds.
    Result<double> run(Device& device, const Tuning& tuning) const {
        dynamic_cast<Tunable&>(device).set_tuning(tuning);
        double logarithms = 0;
        int timed = 0;
        for (const auto& [problem, expected, is_timed] : legs_) {
            SKIFF_ASSIGN(const Run run, time_problem(device, problem, is_timed ? timed_repeats : 0));
            if (const Outcome outcome = compare(problem, run, expected); outcome.verdict != Outcome::passed)
                return fail("a wrong result: {}", outcome.note);
            if (!is_timed) continue;
            double seconds = 0;
            for (const StepTime& step : run.times) seconds += step.seconds;
            if (!(seconds > 0)) return fail("the device gives no times");
            logarithms += std::log(seconds);
            timed++;
        }
        return std::exp(logarithms / timed);
    }

private:
    struct Leg {
        Problem problem;
        std::vector<Outputs> expected;
        bool is_timed;
    };
    std::vector<Leg> legs_;
};

// A GPU's clock may change during the search, so a candidate is timed between two runs of what it would replace.
Result<double> speedup_of(const Course& course, Device& device, const Tuning& candidate, const Tuning& present,
                          double& present_seconds) {
    SKIFF_ASSIGN(const double seconds, course.run(device, candidate));
    const double before = present_seconds;
    SKIFF_ASSIGN(present_seconds, course.run(device, present));
    return std::min(before, present_seconds) / seconds;
}

}  // namespace

std::vector<Workload> workloads_for(const TuningParameter& parameter, bool small) {
    using enum Format;
    const auto model = [&](Format format) {
        return plain_setup(format, format, small ? 4 : 32, small ? 1 : 8, 128, 128);
    };
    const AttentionSetup awkward = plain_setup(q8_0, f16, 5, 1, 96, 72);
    if (parameter.field == &Tuning::key_splits || parameter.field == &Tuning::head_parts)
        return {attention_workload(model(q4_0), 1, small ? 256 : 16384),
                attention_workload(model(f16), 1, small ? 64 : 2048), attention_workload(awkward, 2, 131, false)};
    if (parameter.field == &Tuning::band_rows)
        return {attention_workload(model(q4_0), small ? 16 : 256, small ? 64 : 2048),
                attention_workload(awkward, 15, 70, false)};
    const int32_t tokens = parameter.field == &Tuning::strip_tokens ? 8 : 1;
    return {product_workload(q4_k, small ? 16 : 28672, 4096, tokens),
            product_workload(q6_k, small ? 16 : 4096, small ? 2048 : 14336, tokens),
            product_workload(q8_0, 19, 2336, tokens == 1 ? 1 : 11, false)};
}

Result<Tuning> tune(Device& device, const WorkloadsFor& workloads, const std::function<Status(const Trial&)>& report) {
    Tuning chosen;
    for (const TuningParameter& parameter : tuning_parameters()) {
        SKIFF_ASSIGN(const Course course, Course::create(workloads(parameter)));
        const Tuning present = chosen;
        Result<double> seconds = course.run(device, present);
        if (!seconds) return seconds.error().within(fmt::format("before tuning {}", parameter.name));
        double best = least_speedup;
        for (const int value : parameter.values) {
            Tuning candidate = present;
            candidate.*parameter.field = value;
            const Trial trial = {parameter.name, value, speedup_of(course, device, candidate, present, *seconds)};
            SKIFF_TRY(report(trial));
            if (!trial.speedup || *trial.speedup <= best) continue;
            best = *trial.speedup;
            chosen = candidate;
        }
    }
    return chosen;
}

}  // namespace skiff::checks
