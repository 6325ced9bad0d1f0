#include "graph/rope_table.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

namespace skiff {
namespace {

using Mode = RopeSettings::Mode;

constexpr int64_t max_dims = 1 << 16;

bool has_sections(Mode mode) { return mode != Mode::adjacent && mode != Mode::halves; }
bool is_positive(float value) { return std::isfinite(value) && value > 0; }
int64_t pair_count(const RopeSettings& settings) { return settings.dims / (settings.mode == Mode::vision ? 1 : 2); }

Status validate(const RopeSettings& settings) {
    if (settings.dims < 2 || settings.dims > max_dims || settings.dims % 2 != 0)
        return fail("rope cannot turn {} elements: it needs an even number from 2 to {}", settings.dims, max_dims);
    if (settings.offset < 0 || settings.offset > max_dims)
        return fail("rope offset {} is out of range", settings.offset);
    if (!is_positive(settings.base)) return fail("rope base {} is not a positive number", settings.base);
    if (!is_positive(settings.scale)) return fail("rope scale {} is not a positive number", settings.scale);
    if (!std::isfinite(settings.magnitude)) return fail("rope magnitude {} is not finite", settings.magnitude);
    if (!settings.factors.empty() && std::ssize(settings.factors) != pair_count(settings))
        return fail("rope has {} frequency factors for {} pairs", settings.factors.size(), pair_count(settings));
    if (!std::ranges::all_of(settings.factors, is_positive)) return fail("rope frequency factors must be positive");
    const RopeSettings::Yarn& yarn = settings.yarn;
    if (yarn.mix != 0 && !(is_positive(yarn.mix) && yarn.original_context > 0 && is_positive(yarn.beta_fast) &&
                           is_positive(yarn.beta_slow) && settings.base > 1))
        return fail("YaRN needs a positive mix, original context and betas, and a rope base above 1");
    const auto [fewest, most] = std::ranges::minmax(settings.sections);
    if (has_sections(settings.mode) && (fewest < 0 || most < 1 || most > max_dims))
        return fail("rope sections must be counts of pairs, and not all zero");
    return {};
}

// How much of a pair's unstretched frequency YaRN keeps.
double kept_share(const RopeSettings& settings, int64_t pair) {
    const RopeSettings::Yarn& yarn = settings.yarn;
    if (yarn.mix == 0) return 0;
    const auto pair_with_turns = [&](double turns) {
        return settings.dims * std::log(yarn.original_context / (2 * std::numbers::pi * turns)) /
               (2 * std::log(double{settings.base}));
    };
    const double fast = pair_with_turns(yarn.beta_fast), slow = pair_with_turns(yarn.beta_slow);
    const double low = std::max(0.0, yarn.truncate ? std::floor(fast) : fast);
    const double high = std::min(settings.dims - 1.0, yarn.truncate ? std::ceil(slow) : slow);
    // A ramp of no length is a step.
    return yarn.mix * (1 - std::clamp((pair - low) / std::max(high - low, 1e-3), 0.0, 1.0));
}

struct Placement {
    int axis;
    int64_t exponent;
};

// Sections that end before the last pair start over.
Placement place(const RopeSettings& settings, int64_t pair) {
    if (!has_sections(settings.mode)) return {0, pair};
    const auto& sections = settings.sections;
    int64_t rest = pair % std::reduce(sections.begin(), sections.end());
    if (settings.mode == Mode::interleaved_sections)
        return {rest < 3 * sections[rest % 3] ? static_cast<int>(rest % 3) : 3, pair};
    int axis = 0;
    while (rest >= sections[axis]) rest -= sections[axis++];
    return {axis, settings.mode == Mode::vision ? rest : pair};
}

}  // namespace

Result<RopeTable> make_rope_table(const RopeSettings& settings) {
    SKIFF_TRY(validate(settings));
    const int64_t pairs = pair_count(settings), axes = has_sections(settings.mode) ? std::ssize(settings.sections) : 1;
    RopeTable table = {{settings.mode != Mode::adjacent, settings.offset, settings.magnitude},
                       {Format::f32, {pairs, axes}},
                       std::vector<float>(pairs * axes)};
    if (settings.yarn.mix != 0) table.rope.magnitude *= 1 - 0.1f * std::log(settings.scale);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const auto [axis, exponent] = place(settings, pair);
        const double kept = kept_share(settings, pair);
        double frequency = std::pow(double{settings.base}, -2.0 * exponent / settings.dims);
        frequency *= settings.scale * (1 - kept) + kept;
        if (!settings.factors.empty()) frequency /= settings.factors[pair];
        if (std::abs(frequency) > std::numeric_limits<float>::max())
            return fail("rope frequency {} is not finite in f32", frequency);
        table.frequencies[pair * axes + axis] = static_cast<float>(settings.inverse ? -frequency : frequency);
    }
    return table;
}

}  // namespace skiff
