#include <cmath>

#include "base/byte_order.h"
#include "quantize/rounder.h"

namespace skiff::quantize {
namespace {

constexpr int table_size = 16;

// A shorter table repeats its last entry, behind bounds that nothing passes.
struct Table {
    std::array<float, table_size> levels;
    std::array<float, table_size> bounds;  // above which each level is nearer than the one before
};

Lanes inverse_of(const Lanes& scale) {
    Lanes inverse;
    for (int lane = 0; lane < lanes; lane++) inverse[lane] = ratio_or_zero(1, scale[lane]);
    return inverse;
}

// The one of `choices` that belongs to the level nearest to `value`.
float pick(const std::array<float, table_size>& bounds, const std::array<float, table_size>& choices, float value) {
    float picked = choices[0];
#pragma GCC unroll 16
    for (int i = 1; i < table_size; i++) {
        const float choice = choices[i];
        picked = value > bounds[i] ? choice : picked;
    }
    return picked;
}

SKIFF_WIDE_LOOPS Lanes extremes(const Groups& groups) {
    Lanes extreme = {};
    for (const Lanes& values : groups.values) {
        for (int lane = 0; lane < lanes; lane++) {
            const float value = values[lane], known = extreme[lane];
            extreme[lane] = std::abs(value) > std::abs(known) ? value : known;
        }
    }
    return extreme;
}

SKIFF_WIDE_LOOPS void measure_integers(const Groups& groups, const Scaling& scaling, float lowest, float highest,
                                       bool has_minimum, Moments& moments) {
    const Lanes inverse = inverse_of(scaling.scale);
    const auto level_of = [&](int, int lane, float value) {
        return nearest_integer(value * inverse[lane], lowest, highest);
    };
    if (has_minimum)
        sum_moments<true>(groups, scaling, moments, level_of);
    else
        sum_moments<false>(groups, scaling, moments, level_of);
}

SKIFF_WIDE_LOOPS void measure_table(const Groups& groups, const Scaling& scaling, const Table& table,
                                    Moments& moments) {
    const Lanes inverse = inverse_of(scaling.scale);
    sum_moments<false>(groups, scaling, moments, [&](int, int lane, float value) {
        return pick(table.bounds, table.levels, value * inverse[lane]);
    });
}

// Four elements travel in one word from their lanes to their group.
template <class IndexOf>
void write_indices(const Groups& groups, const Scaling& scaling, uint8_t* indices, const IndexOf& index_of) {
    const Lanes inverse = inverse_of(scaling.scale);
    const int size = groups.size();
    for (int first = 0; first < size; first += 4) {
        LanesOf<uint32_t> quads = {};
        for (int i = 0; i < 4; i++) {
            const Lanes& values = groups.values[first + i];
            for (int lane = 0; lane < lanes; lane++) {
                const float index = index_of((values[lane] + scaling.minimum[lane]) * inverse[lane]);
                quads[lane] |= static_cast<uint32_t>(static_cast<int32_t>(index)) << 8 * i;
            }
        }
        for (int lane = 0; lane < lanes; lane++) store_little(indices + lane * size + first, quads[lane]);
    }
}

SKIFF_WIDE_LOOPS void round_to_integers(const Groups& groups, const Scaling& scaling, float lowest, float highest,
                                        uint8_t* indices) {
    write_indices(groups, scaling, indices,
                  [=](float value) { return nearest_integer(value, lowest, highest) - lowest; });
}

SKIFF_WIDE_LOOPS void round_to_table(const Groups& groups, const Scaling& scaling, const Table& table,
                                     uint8_t* indices) {
    static constexpr std::array<float, table_size> order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    write_indices(groups, scaling, indices, [&](float value) { return pick(table.bounds, order, value); });
}

class IntegerRounder : public Rounder {
public:
    IntegerRounder(const Levels& levels, bool has_minimum)
        : lowest_(levels.lowest), highest_(levels.highest), has_minimum_(has_minimum) {}

    Lanes start(const Groups& groups) override { return extremes(groups); }
    void measure(const Groups& groups, const Scaling& scaling, Moments& moments) override {
        measure_integers(groups, scaling, lowest_, highest_, has_minimum_, moments);
    }
    void round(const Groups& groups, const Scaling& scaling, Codes& codes) override {
        round_to_integers(groups, scaling, lowest_, highest_, codes.levels.data());
    }

private:
    float lowest_;
    float highest_;
    bool has_minimum_;
};

class TableRounder : public Rounder {
public:
    explicit TableRounder(const std::vector<float>& levels) {
        table_.levels.fill(levels.back());
        table_.bounds.fill(INFINITY);
        for (size_t i = 0; i < levels.size(); i++) table_.levels.at(i) = levels[i];
        for (size_t i = 1; i < levels.size(); i++) table_.bounds[i] = (levels[i - 1] + levels[i]) / 2;
    }

    Lanes start(const Groups& groups) override { return extremes(groups); }
    void measure(const Groups& groups, const Scaling& scaling, Moments& moments) override {
        measure_table(groups, scaling, table_, moments);
    }
    void round(const Groups& groups, const Scaling& scaling, Codes& codes) override {
        round_to_table(groups, scaling, table_, codes.levels.data());
    }

private:
    Table table_;
};

}  // namespace

std::unique_ptr<Rounder> make_level_rounder(const Levels& levels, bool has_minimum) {
    if (levels.table.empty()) return std::make_unique<IntegerRounder>(levels, has_minimum);
    return std::make_unique<TableRounder>(levels.table);
}

}  // namespace skiff::quantize
