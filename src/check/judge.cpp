#include "check/judge.h"

#include <algorithm>
#include <cmath>

#include "check/run.h"

namespace skiff::checks {
namespace {

// The error of a row is noisier than the whole's, and that of a very short row says nothing.
constexpr double row_slack = 4;
constexpr int64_t shortest_checked_row = 16;

Result<std::vector<Outputs>> expected_outputs(const Problem& problem) {
    if (std::ranges::any_of(problem.launches, [](const Launch& launch) { return launch.expected.empty(); }))
        return evaluate(problem);
    std::vector<Outputs> outputs(problem.launches.size());
    std::ranges::transform(problem.launches, outputs.begin(), &Launch::expected);
    return outputs;
}

std::string worst_element(std::span<const float> got, std::span<const float> want, int64_t width) {
    const auto distance = [&](size_t i) {
        return got[i] == want[i] ? 0 : std::isnan(got[i] - want[i]) ? INFINITY : std::abs(got[i] - want[i]);
    };
    size_t worst = 0;
    for (size_t i = 0; i < got.size(); i++)
        if (distance(i) > distance(worst)) worst = i;
    return fmt::format("row {}, column {} is {}, not {}", worst / width, worst % width, got[worst], want[worst]);
}

Status check_rows(std::span<const float> got, std::span<const float> want, int64_t width, double tolerance) {
    if (width < shortest_checked_row) return {};
    for (size_t at = 0; at < got.size(); at += width) {
        const double error = relative_error(got.subspan(at, width), want.subspan(at, width));
        if (error > row_slack * tolerance) return fail("row {} alone has an error of {:.1e}", at / width, error);
    }
    return {};
}

Outcome compare_outputs(const Problem& problem, const Run& run, const std::vector<Outputs>& expected, Rows rows) {
    Outcome outcome = {Outcome::passed, 0, problem.tolerance, run.kernels};
    for (size_t launch = 0; launch < problem.launches.size(); launch++) {
        for (size_t i = 0; i < problem.graph.outputs().size(); i++) {
            const std::vector<float>&got = run.outputs[launch][i], &want = expected[launch][i];
            SKIFF_ASSERT(got.size() == want.size());
            const TensorType& type = problem.graph.outputs()[i].type;
            const int64_t width = type.rank() > 1 ? type.width() : 1;
            const double error = relative_error(got, want);
            outcome.error = std::max(outcome.error, error);
            Status right;
            if (error > (type.format == Format::i32 ? 0 : problem.tolerance))
                right = Error{worst_element(got, want, width)};
            else if (rows == Rows::checked)
                right = check_rows(got, want, width, problem.tolerance);
            if (right || outcome.verdict == Outcome::failed) continue;
            outcome.verdict = Outcome::failed;
            outcome.note = fmt::format("launch {} with {} tokens, output {}: {}", launch,
                                       problem.launches[launch].counts[0], i, right.error().message);
        }
    }
    return outcome;
}

}  // namespace

double tolerance_for(Format format) {
    if (format == Format::f32) return f32_tolerance;
    return format == Format::f16 ? f16_tolerance : quantized_tolerance;
}

double relative_error(std::span<const float> got, std::span<const float> want) {
    if (got.size() != want.size()) return INFINITY;
    double difference = 0, size = 0;
    for (size_t i = 0; i < got.size(); i++) {
        if (std::isinf(want[i]) && got[i] == want[i]) continue;
        const double wanted = want[i], off = got[i] - wanted;
        difference += off * off;
        size += wanted * wanted;
    }
    if (!std::isfinite(difference)) return INFINITY;
    if (size == 0) return difference == 0 ? 0 : INFINITY;
    return std::sqrt(difference / size);
}

Outcome judge(Device& device, const Problem& problem, Rows rows) {
    const auto expected = expected_outputs(problem);
    if (!expected) return Outcome::of_error(expected.error());
    if (const Status room = check_room(device, problem); !room) return Outcome::not_supported(room.error().message);
    const Result<Run> run = run_problem(device, problem);
    if (!run) return Outcome::of_error(run.error());
    return compare_outputs(problem, *run, *expected, rows);
}

Outcome compare(const Problem& problem, const Run& run, const std::vector<Outputs>& expected) {
    return compare_outputs(problem, run, expected, Rows::checked);
}

}  // namespace skiff::checks
