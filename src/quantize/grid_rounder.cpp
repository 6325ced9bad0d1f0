// Finds the nearest entry of a grid exactly, under any weights. An entry's error is the sum of its halves' errors, and
// a grid has at most 81 different halves. So those are measured first, and each entry then costs one comparison.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "formats/codebooks.h"
#include "quantize/search.h"

namespace skiff::quantize {
namespace {

constexpr int sign_run = 8, max_group = 32, max_alphabet = 8;

using Integers = LanesOf<int32_t>;

struct Nearest {
    Lanes error;
    Integers entry;
};

int32_t lower(int32_t a, int32_t b) { return a < b ? a : b; }

// For each weight of a vector, its error at each letter of the alphabet.
using LetterErrors = std::array<std::array<Lanes, max_alphabet>, sign_run>;

Lanes half_error(const std::array<Lanes, max_alphabet>* errors, const std::vector<uint8_t>& half) {
    Lanes sum;
    const Lanes &a = errors[0][half[0]], &b = errors[1][half[1]];
    if (half.size() == 2) {
        for (int lane = 0; lane < lanes; lane++) sum[lane] = a[lane] + b[lane];
    } else {
        const Lanes &c = errors[2][half[2]], &d = errors[3][half[3]];
        for (int lane = 0; lane < lanes; lane++) sum[lane] = (a[lane] + b[lane]) + (c[lane] + d[lane]);
    }
    return sum;
}

SKIFF_WIDE_LOOPS Nearest nearest_entries(const Grid& grid, const Lanes* targets, const Lanes* weights,
                                         const Lanes& scale, const Lanes& shift) {
    alignas(64) LetterErrors errors;
    for (int i = 0; i < grid.width; i++) {
        for (size_t letter = 0; letter < grid.alphabet.size(); letter++) {
            const float level = grid.alphabet[letter];
            for (int lane = 0; lane < lanes; lane++) {
                const float rest = targets[i][lane] - scale[lane] * (level + shift[lane]);
                errors[i][letter][lane] = weights[i][lane] * rest * rest;
            }
        }
    }
    // Errors are not negative, so their bits sort as integers do. The lowest make way for the index of the half.
    constexpr int32_t half_mask = 127;
    alignas(64) std::array<Integers, Grid::max_halves> endings;
    const int halves = static_cast<int>(grid.halves.size());
    for (int half = 0; half < halves; half++) {
        const Lanes error = half_error(&errors[grid.width / 2], grid.halves[half]);
        for (int lane = 0; lane < lanes; lane++)
            endings[half][lane] = (std::bit_cast<int32_t>(error[lane]) & ~half_mask) | half;
    }

    alignas(64) Lanes best_error;
    alignas(64) Integers best_pair;
    best_error.fill(INFINITY);
    best_pair.fill(grid.endings[0][0]);
    for (int half = 0; half < halves; half++) {
        const std::vector<uint8_t>& choices = grid.endings[half];
        if (choices.empty()) continue;
        alignas(64) Integers ending = endings[choices[0]];
        for (size_t at = 1; at < choices.size(); at += 4) {
            const Integers &a = endings[choices[at]], &b = endings[choices[at + 1]];
            const Integers &c = endings[choices[at + 2]], &d = endings[choices[at + 3]];
            for (int lane = 0; lane < lanes; lane++)
                ending[lane] = lower(ending[lane], lower(lower(a[lane], b[lane]), lower(c[lane], d[lane])));
        }
        const Lanes beginning = half_error(errors.data(), grid.halves[half]);
        for (int lane = 0; lane < lanes; lane++) {
            const float error = beginning[lane] + std::bit_cast<float>(ending[lane]), known = best_error[lane];
            const int32_t pair = half * Grid::max_halves + (ending[lane] & half_mask), known_pair = best_pair[lane];
            best_pair[lane] = error < known ? pair : known_pair;
            best_error[lane] = error < known ? error : known;
        }
    }
    Nearest nearest = {best_error};
    for (int lane = 0; lane < lanes; lane++) nearest.entry[lane] = grid.entry_of_pair[best_pair[lane]];
    return nearest;
}

SKIFF_WIDE_LOOPS void measure_levels(const Groups& groups, const Scaling& scaling, const Lanes* levels,
                                     Moments& moments) {
    sum_moments<false>(groups, scaling, moments, [=](int i, int lane, float) { return levels[i][lane]; });
}

// The best scale for the levels -1, 0 and 1. Some number of the largest weights take 1 or -1, and prefix sums over the
// weights in that order, built once, give the error of each number.
float ternary_scale(const Groups& groups, int lane) {
    const int size = groups.size();
    std::array<float, max_group> magnitudes, weights;
    for (int i = 0; i < size; i++) {
        const float magnitude = std::abs(groups.values[i][lane]);
        int at = i;
        for (; at > 0 && magnitudes[at - 1] < magnitude; at--)
            magnitudes[at] = magnitudes[at - 1], weights[at] = weights[at - 1];
        magnitudes[at] = magnitude, weights[at] = groups.weights[i][lane];
    }
    float weighted_sum = 0, total_weight = 0, best_gain = 0, best_scale = 0;
    for (int i = 0; i < size; i++) {
        weighted_sum += weights[i] * magnitudes[i];
        total_weight += weights[i];
        const float scale = weighted_sum / total_weight;
        if (scale * weighted_sum > best_gain) best_gain = scale * weighted_sum, best_scale = scale;
    }
    return best_scale;
}

class GridRounder : public Rounder {
public:
    explicit GridRounder(const Grid& grid) : grid_(grid) {
        const float top = grid.alphabet.back();
        free_search_ = {.levels = {.table = grid.alphabet}, .scans = {{0.7f * top, 1.3f * top, 5}}};
        free_rounder_ = make_level_rounder(free_search_.levels, false);
        for (auto entry = grid.entries.begin(); entry != grid.entries.end(); entry += grid.width)
            if (std::count(entry, entry + grid.width, *entry) == grid.width)
                highest_flat_level_ = at_least(*entry, highest_flat_level_);
    }

    Lanes start(const Groups& groups) override {
        targets_ = groups;
        if (shifted()) {
            for (Lanes& shifts : shifts_) shifts.fill(codebooks::iq1_delta);
            signs_ = {};
            shifts_are_open_ = true;
            Lanes scale;
            for (int lane = 0; lane < lanes; lane++) scale[lane] = ternary_scale(groups, lane);
            return scale;
        }
        for (int run = 0; run < groups.size() / sign_run; run++) take_signs(run);
        Lanes scale = fit_groups(free_search_, *free_rounder_, targets_).scale;
        // Weights of like size could all take a high level, but the grid has no such entry.
        Lanes smallest = targets_.values[0];
        for (const Lanes& values : targets_.values)
            for (int lane = 0; lane < lanes; lane++) smallest[lane] = at_most(values[lane], smallest[lane]);
        for (int lane = 0; lane < lanes; lane++)
            scale[lane] = at_least(scale[lane], smallest[lane] / highest_flat_level_);
        for (int run = 0; grid_.signs == Grid::Signs::even && run < groups.size() / sign_run; run++)
            make_signs_even(run, scale);
        return scale;
    }

    void measure(const Groups& groups, const Scaling& scaling, Moments& moments) override {
        choose_entries(scaling.scale);
        // A shift seldom changes with the scale, so it is chosen only at the first and the last.
        if (std::exchange(shifts_are_open_, false)) choose_shifts(scaling.scale);
        const int width = grid_.width;
        for (int vector = 0; vector * width < groups.size(); vector++) {
            for (int lane = 0; lane < lanes; lane++) {
                const float* entry = &grid_.entries[nearest_[vector].entry[lane] * width];
                const float shift = shifts_[vector][lane];
                for (int i = 0; i < width; i++) levels_[vector * width + i][lane] = entry[i] + shift;
            }
        }
        measure_levels(targets_, scaling, levels_.data(), moments);
    }

    void round(const Groups& groups, const Scaling& scaling, Codes& codes) override {
        choose_entries(scaling.scale);
        if (shifted()) choose_shifts(scaling.scale);
        const int vectors = groups.size() / grid_.width, runs = groups.size() / sign_run;
        for (int lane = 0; lane < lanes; lane++) {
            for (int i = 0; i < vectors; i++) codes.entries[lane * vectors + i] = nearest_[i].entry[lane];
            for (int i = 0; i < runs; i++) codes.signs[lane * runs + i] = signs_[i][lane];
        }
    }

private:
    bool shifted() const { return grid_.signs == Grid::Signs::shifted; }

    void take_signs(int run) {
        signs_[run] = {};
        for (int i = 0; i < sign_run; i++) {
            Lanes& values = targets_.values[run * sign_run + i];
            for (int lane = 0; lane < lanes; lane++) {
                signs_[run][lane] |= (values[lane] < 0) << i;
                values[lane] = std::abs(values[lane]);
            }
        }
    }

    // The weight that loses least takes the wrong sign, and so the smallest magnitude.
    void make_signs_even(int run, const Lanes& scale) {
        for (int lane = 0; lane < lanes; lane++) {
            if (std::popcount(static_cast<uint32_t>(signs_[run][lane])) % 2 == 0) continue;
            const float smallest = scale[lane] * grid_.alphabet[0];
            int cheapest = 0;
            float least_loss = INFINITY;
            for (int i = 0; i < sign_run; i++) {
                const float value = targets_.values[run * sign_run + i][lane];
                const float usual_miss = at_most(std::abs(value - smallest), smallest);
                const float loss = targets_.weights[run * sign_run + i][lane] *
                                   ((value + smallest) * (value + smallest) - usual_miss * usual_miss);
                cheapest = loss < least_loss ? i : cheapest;
                least_loss = at_most(loss, least_loss);
            }
            signs_[run][lane] ^= 1 << cheapest;
            targets_.values[run * sign_run + cheapest][lane] *= -1;
        }
    }

    Nearest find_nearest(int vector, const Lanes& scale, const Lanes& shift) const {
        const int first = vector * grid_.width;
        return nearest_entries(grid_, &targets_.values[first], &targets_.weights[first], scale, shift);
    }

    void choose_entries(const Lanes& scale) {
        for (int vector = 0; vector * grid_.width < targets_.size(); vector++)
            nearest_[vector] = find_nearest(vector, scale, shifts_[vector]);
    }

    // Gives each run the better of its two shifts, once choose_entries() has measured the present one.
    void choose_shifts(const Lanes& scale) {
        const int together = grid_.shift_run / grid_.width;
        for (int first = 0; first * grid_.width < targets_.size(); first += together) {
            std::array<Nearest, max_group / sign_run> other;
            Lanes saving = {};
            for (int i = 0; i < together; i++) {
                Lanes opposite;
                for (int lane = 0; lane < lanes; lane++) opposite[lane] = -shifts_[first + i][lane];
                other[i] = find_nearest(first + i, scale, opposite);
                for (int lane = 0; lane < lanes; lane++)
                    saving[lane] += nearest_[first + i].error[lane] - other[i].error[lane];
            }
            for (int i = 0; i < together; i++) {
                for (int lane = 0; lane < lanes; lane++) {
                    if (saving[lane] <= 0) continue;
                    shifts_[first + i][lane] *= -1;
                    signs_[first + i][lane] ^= 1;
                    nearest_[first + i].entry[lane] = other[i].entry[lane];
                }
            }
        }
    }

    const Grid& grid_;
    float highest_flat_level_ = 0;
    Search free_search_;
    std::unique_ptr<Rounder> free_rounder_;
    Groups targets_;  // the values, less the signs that are stored apart
    std::array<Integers, max_group / sign_run> signs_;
    std::array<Nearest, max_group / 4> nearest_;
    std::array<Lanes, max_group / 4> shifts_ = {};
    bool shifts_are_open_ = false;
    std::array<Lanes, max_group> levels_;
};

}  // namespace

Grid::Grid(std::vector<float> entry_values, int entry_width, Signs sign_rule, int run)
    : width(entry_width), signs(sign_rule), shift_run(run), entries(std::move(entry_values)) {
    for (const float value : entries) {
        const auto at = std::ranges::lower_bound(alphabet, value);
        if (at == alphabet.end() || *at != value) alphabet.insert(at, value);
    }
    const auto half_at = [&](size_t first) -> uint8_t {
        std::vector<uint8_t> half(width / 2);
        for (size_t i = 0; i < half.size(); i++)
            half[i] = std::ranges::find(alphabet, entries[first + i]) - alphabet.begin();
        const size_t index = std::ranges::find(halves, half) - halves.begin();
        if (index == halves.size()) halves.push_back(half);
        return index;
    };
    endings.resize(max_halves);
    entry_of_pair.resize(max_halves * max_halves);
    for (size_t first = 0; first < entries.size(); first += width) {
        const uint8_t beginning = half_at(first), ending = half_at(first + width / 2);
        endings.at(beginning).push_back(ending);
        entry_of_pair.at(beginning * max_halves + ending) = first / width;
    }
    for (std::vector<uint8_t>& list : endings)
        while (!list.empty() && list.size() % 4 != 1) list.push_back(list.front());
}

std::unique_ptr<Rounder> make_grid_rounder(const Grid& grid) { return std::make_unique<GridRounder>(grid); }

}  // namespace skiff::quantize
