#include "quantize/search.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "formats/half.h"

namespace skiff::quantize {
namespace {

// The best scaling that each group has met.
struct Best {
    Lanes error;
    Scaling scaling = {};
    Moments moments = {};

    Best() { error.fill(INFINITY); }
};

using Mask = LanesOf<int32_t>;

template <class T>
void take_where(const Mask& mask, const LanesOf<T>& from, LanesOf<T>& to) {
    for (int lane = 0; lane < lanes; lane++) {
        const T offered = from[lane], held = to[lane];
        to[lane] = mask[lane] ? offered : held;
    }
}

SKIFF_WIDE_LOOPS Mask keep_better(const Scaling& scaling, const Moments& moments, bool has_minimum, Best& best) {
    Mask better;
    for (int lane = 0; lane < lanes; lane++) better[lane] = moments.rr[lane] < best.error[lane];
    take_where(better, moments.rr, best.error);
    take_where(better, scaling.scale, best.scaling.scale);
    take_where(better, moments.rq, best.moments.rq);
    take_where(better, moments.qq, best.moments.qq);
    if (has_minimum) {
        take_where(better, scaling.minimum, best.scaling.minimum);
        take_where(better, moments.r, best.moments.r);
        take_where(better, moments.q, best.moments.q);
    }
    return better;
}

// Moves to the scale of least error for the levels that were measured. Only `rr` is brought up to date.
SKIFF_WIDE_LOOPS void fit_scale(Scaling& scaling, Moments& moments) {
    for (int lane = 0; lane < lanes; lane++) {
        const float step = ratio_or_zero(moments.rq[lane], moments.qq[lane]);
        scaling.scale[lane] += step;
        moments.rr[lane] -= step * moments.rq[lane];
    }
}

// The same for scale and minimum together.
SKIFF_WIDE_LOOPS void fit_line(const Lanes& total_weight, float least_minimum, Scaling& scaling, Moments& moments) {
    for (int lane = 0; lane < lanes; lane++) {
        const float w = total_weight[lane], r = moments.r[lane], q = moments.q[lane];
        const float rq = moments.rq[lane], qq = moments.qq[lane], minimum = scaling.minimum[lane];
        const float spread = w * qq - q * q, free_step = (w * rq - q * r) / spread;
        const float slope = spread > 1e-4f * w * qq ? free_step : 0;  // with one level in use, any slope will do
        const float lift = at_least(minimum + (slope * q - r) / w, least_minimum) - minimum;
        const float step = ratio_or_zero(rq + lift * q, qq);
        scaling.scale[lane] += step;
        scaling.minimum[lane] = minimum + lift;
        moments.rr[lane] += lift * (2 * r + lift * w) - step * (rq + lift * q);
    }
}

struct Extent {
    Lanes low, high, total_weight;
};

SKIFF_WIDE_LOOPS Extent extent_of(const Groups& groups, float highest_low) {
    Extent extent = {};
    extent.low.fill(highest_low);
    extent.high.fill(-INFINITY);
    for (int i = 0; i < groups.size(); i++) {
        const Lanes &values = groups.values[i], &weights = groups.weights[i];
        for (int lane = 0; lane < lanes; lane++) {
            extent.low[lane] = at_most(values[lane], extent.low[lane]);
            extent.high[lane] = at_least(values[lane], extent.high[lane]);
            extent.total_weight[lane] += weights[lane];
        }
    }
    return extent;
}

// Never infinite, and zero only for zero.
uint16_t to_scale_bits(float value) {
    constexpr float least = 0x1p-24f, most = 65504;
    return value == 0 ? 0 : float_to_f16(std::copysign(at_most(at_least(std::abs(value), least), most), value));
}

// The scales of one byte, halved since the levels of E2M1 are doubled.
float byte_scale(ScaleType type, int32_t code) {
    if (type == ScaleType::e8m0) return std::bit_cast<float>(code < 2 ? (code + 1) << 21 : (code - 1) << 23);
    return code < 8 ? static_cast<float>(code) * 0x1p-10f : std::bit_cast<float>((code + (119 << 3)) << 20);
}

// The highest code whose scale is no more than `scale`, before it is held to the type's range.
int32_t byte_below(ScaleType type, float scale) {
    const auto bits = std::bit_cast<int32_t>(scale);
    if (type == ScaleType::e8m0) return (bits >> 23) + 1;
    return scale < 0x1p-7f ? static_cast<int32_t>(scale * 0x1p10f) : (bits >> 20) - (119 << 3);
}

class Searcher {
public:
    Searcher(const Search& search, Rounder& rounder, const Groups& groups)
        : search_(search), ladder_(search.ladder), rounder_(rounder), groups_(groups) {
        // On a ladder, minimums have no sign.
        const bool on_ladder = search.block_groups > 1;
        least_minimum_ = on_ladder ? 0 : -INFINITY;
        if (search.has_minimum)
            extent_ = extent_of(groups, on_ladder ? 0 : INFINITY);
        else
            size_ = rounder.start(groups);
    }

    Best fit_groups() {
        Best best;
        for (const Scan& scan : search_.scans) {
            const float step = ratio_or_zero(scan.last - scan.first, static_cast<float>(scan.count - 1));
            for (int i = 0; i < scan.count; i++) try_size_at(scan.first + static_cast<float>(i) * step, best);
        }
        for (int i = 0; i < search_.polishes; i++) try_and_fit(best.scaling, best);
        return best;
    }

    void solve(Solution& solution) {
        const Scaling scaling = search_.scale_type != ScaleType::f16 ? choose_bytes(solution)
                                : search_.block_groups == 1          ? store_directly(fit_groups(), solution)
                                                                     : store_on_ladder(fit_groups(), solution);
        rounder_.round(groups_, scaling, solution.codes);
    }

private:
    void try_and_fit(Scaling scaling, Best& best) {
        rounder_.measure(groups_, scaling, moments_);
        if (search_.has_minimum)
            fit_line(extent_.total_weight, least_minimum_, scaling, moments_);
        else
            fit_scale(scaling, moments_);
        keep_better(scaling, moments_, search_.has_minimum, best);
    }

    void try_size_at(float level, Best& best) {
        Scaling scaling = {};
        const float per_level = 1 / level;
        if (!search_.has_minimum) {
            for (int lane = 0; lane < lanes; lane++) scaling.scale[lane] = size_[lane] * per_level;
            try_and_fit(scaling, best);
            return;
        }
        // The levels that the range exceeds or leaves unused lie at its top, at both ends, or at its bottom.
        const float excess = level - static_cast<float>(search_.levels.highest);
        for (const float share : {0.0f, 0.5f, 1.0f}) {
            for (int lane = 0; lane < lanes; lane++) {
                const float scale = (extent_.high[lane] - extent_.low[lane]) * per_level;
                scaling.scale[lane] = scale;
                scaling.minimum[lane] = at_least(-extent_.low[lane] - share * excess * scale, least_minimum_);
            }
            try_and_fit(scaling, best);
            if (std::abs(excess) < 0.1f) break;
        }
    }

    Mask try_as_it_is(const Scaling& scaling, Best& best) {
        rounder_.measure(groups_, scaling, moments_);
        return keep_better(scaling, moments_, search_.has_minimum, best);
    }

    Scaling choose_bytes(Solution& solution) {
        const ScaleType type = search_.scale_type;
        const bool coarse = type == ScaleType::e8m0;
        Best best;
        solution.group_scales = {};
        for (int step = coarse ? 0 : -2; step <= (coarse ? 1 : 7); step++) {
            Scaling scaling = {};
            LanesOf<int32_t> codes;
            for (int lane = 0; lane < lanes; lane++) {
                const float tight = std::abs(size_[lane]) / search_.levels.table.back();
                codes[lane] = std::clamp(byte_below(type, tight) + step, 0, coarse ? 254 : 126);
                scaling.scale[lane] = byte_scale(type, codes[lane]);
            }
            take_where(try_as_it_is(scaling, best), codes, solution.group_scales);
        }
        return best.scaling;
    }

    static Scaling store_directly(const Best& fitted, Solution& solution) {
        Scaling scaling;
        for (int lane = 0; lane < lanes; lane++) {
            solution.block_scales[lane] = to_scale_bits(fitted.scaling.scale[lane]);
            solution.block_minimums[lane] = to_scale_bits(fitted.scaling.minimum[lane]);
            scaling.scale[lane] = f16_to_float(solution.block_scales[lane]);
            scaling.minimum[lane] = f16_to_float(solution.block_minimums[lane]);
        }
        return scaling;
    }

    float rung_near(float code) const { return nearest_integer(code, ladder_.lowest, ladder_.highest); }
    float multiple(float code) const { return ladder_.unit * (code + ladder_.offset); }

    // For each block, the scale whose multiples lie nearest to `wanted`, where a miss costs `cost` times its square.
    void choose_block_scales(const Lanes& wanted, const Lanes& cost, std::array<uint16_t, lanes>& bits) const {
        constexpr std::array stretches = {1.0f, 0.98f, 1.02f, 0.96f, 1.04f, 0.93f, 1.07f, 1.11f};
        const int count = search_.block_groups;
        const float top = multiple(ladder_.lowest < 0 ? ladder_.lowest : ladder_.highest);
        for (int first = 0; first < lanes; first += count) {
            float extreme = 0;
            for (int lane = first; lane < first + count; lane++)
                extreme = std::abs(wanted[lane]) > std::abs(extreme) ? wanted[lane] : extreme;
            std::array<float, stretches.size()> steps, inverses, errors = {};
            for (size_t i = 0; i < steps.size(); i++) {
                steps[i] = extreme / top * ladder_.unit * stretches[i];
                inverses[i] = ratio_or_zero(1, steps[i]);
            }
            for (int lane = first; lane < first + count; lane++) {
#pragma GCC unroll 1
                for (size_t i = 0; i < steps.size(); i++) {
                    const float code = rung_near(wanted[lane] * inverses[i] - ladder_.offset);
                    const float miss = wanted[lane] - steps[i] * (code + ladder_.offset);
                    errors[i] += cost[lane] * miss * miss;
                }
            }
            bits[first / count] =
                to_scale_bits(steps[std::ranges::min_element(errors) - errors.begin()] / ladder_.unit);
        }
    }

    Lanes by_group(const std::array<uint16_t, lanes>& bits) const {
        Lanes values;
        const int count = search_.block_groups;
        for (int block = 0; block * count < lanes; block++)
            std::fill_n(&values[block * count], count, f16_to_float(bits[block]));
        return values;
    }

    Scaling store_on_ladder(const Best& fitted, Solution& solution) {
        const bool has_minimum = search_.has_minimum;
        choose_block_scales(fitted.scaling.scale, fitted.moments.qq, solution.block_scales);
        solution.block_minimums = {};
        if (has_minimum) choose_block_scales(fitted.scaling.minimum, extent_.total_weight, solution.block_minimums);
        const Lanes block_scale = by_group(solution.block_scales), block_minimum = by_group(solution.block_minimums);

        Best best;
        Scaling chosen = {};  // the codes
        for (const float step : {0.0f, -1.0f, 1.0f}) {
            Scaling codes = {}, scaling = {};
            for (int lane = 0; lane < lanes; lane++) {
                const float ideal = ratio_or_zero(fitted.scaling.scale[lane], block_scale[lane] * ladder_.unit);
                codes.scale[lane] = rung_near(rung_near(ideal - ladder_.offset) + step);
                scaling.scale[lane] = block_scale[lane] * multiple(codes.scale[lane]);
            }
            for (const float lift : {0.0f, -1.0f, 1.0f}) {
                for (int lane = 0; has_minimum && lane < lanes; lane++) {
                    // The mean level stays where it was.
                    const float drift = (scaling.scale[lane] - fitted.scaling.scale[lane]) * fitted.moments.q[lane];
                    const float ideal = fitted.scaling.minimum[lane] + drift / extent_.total_weight[lane];
                    codes.minimum[lane] = rung_near(ratio_or_zero(ideal, block_minimum[lane]) + lift);
                    scaling.minimum[lane] = block_minimum[lane] * codes.minimum[lane];
                }
                const Mask better = try_as_it_is(scaling, best);
                take_where(better, codes.scale, chosen.scale);
                if (!has_minimum) break;
                take_where(better, codes.minimum, chosen.minimum);
            }
        }
        for (int block = 0; block * search_.block_groups < lanes; block++)
            refit_block(block, chosen, best.moments, solution);

        Scaling scaling = {by_group(solution.block_scales), by_group(solution.block_minimums)};
        for (int lane = 0; lane < lanes; lane++) {
            solution.group_scales[lane] = static_cast<int32_t>(chosen.scale[lane]);
            solution.group_minimums[lane] = static_cast<int32_t>(chosen.minimum[lane]);
            scaling.scale[lane] *= multiple(chosen.scale[lane]);
            scaling.minimum[lane] *= chosen.minimum[lane];
        }
        return scaling;
    }

    // Least squares for a block's scale and minimum, given the codes of its groups and their levels.
    void refit_block(int block, const Scaling& codes, const Moments& moments, Solution& solution) const {
        double ss = 0, sm = 0, mm = 0, rs = 0, rm = 0;
        for (int lane = block * search_.block_groups; lane < (block + 1) * search_.block_groups; lane++) {
            const double s = multiple(codes.scale[lane]), m = -codes.minimum[lane];
            ss += s * s * moments.qq[lane];
            sm += s * m * moments.q[lane];
            mm += m * m * extent_.total_weight[lane];
            rs += s * moments.rq[lane];
            rm += m * moments.r[lane];
        }
        const double determinant = ss * mm - sm * sm;
        double lift = 0;
        if (determinant > 1e-4 * ss * mm) {
            const float minimum = f16_to_float(solution.block_minimums[block]);
            solution.block_minimums[block] = to_scale_bits(minimum + (ss * rm - sm * rs) / determinant);
            lift = f16_to_float(solution.block_minimums[block]) - minimum;
        }
        uint16_t& scale = solution.block_scales[block];
        if (ss > 0) scale = to_scale_bits(f16_to_float(scale) + (rs - sm * lift) / ss);
    }

    const Search& search_;
    const Ladder ladder_;
    Rounder& rounder_;
    const Groups& groups_;
    float least_minimum_;
    Lanes size_ = {};
    Extent extent_ = {};
    Moments moments_ = {};
};

}  // namespace

void search_scales(const Search& search, Rounder& rounder, const Groups& groups, Solution& solution) {
    Searcher(search, rounder, groups).solve(solution);
}

Scaling fit_groups(const Search& search, Rounder& rounder, const Groups& groups) {
    return Searcher(search, rounder, groups).fit_groups().scaling;
}

}  // namespace skiff::quantize
