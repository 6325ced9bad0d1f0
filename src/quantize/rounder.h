// Rounding groups of weights to a format's levels, at given scales.
//
// A group is the run of weights that shares a scale. Many groups are searched at once, one in each lane, so that every
// loop is a plain one over lanes, which compilers vectorize for any processor.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "base/wide_loops.h"

namespace skiff::quantize {

constexpr int lanes = 64;

template <class T>
using LanesOf = std::array<T, lanes>;
using Lanes = LanesOf<float>;

// Lanes itself is not aligned, since GCC 12 misplaces such values when they are returned.
template <class T>
struct CacheLineAllocator {
    using value_type = T;
    static constexpr std::align_val_t line{64};
    T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), line)); }
    void deallocate(T* memory, size_t /*count*/) { operator delete(memory, line); }
    bool operator==(const CacheLineAllocator&) const = default;
};
using LaneRows = std::vector<Lanes, CacheLineAllocator<Lanes>>;

// Both are indexed by the element of a group. Lanes that hold no group have zeros for values.
struct Groups {
    LaneRows values;
    LaneRows weights;  // of the squared errors; positive

    int size() const { return static_cast<int>(values.size()); }
};

// A weight is stored as scale * level - minimum.
struct Scaling {
    Lanes scale;
    Lanes minimum;
};

// Weighted sums over each group, of its levels q and of what is left of its values, r. They give the error at any
// other scaling of the same levels. Sums of the values themselves would lose it to cancellation.
struct Moments {
    Lanes rr, rq, qq;
    Lanes r, q;  // only for formats with a minimum
};

// Group after group, in the order of the weights.
struct Codes {
    std::vector<uint8_t> levels;    // the index of each weight's level
    std::vector<uint16_t> entries;  // with a grid, each vector's entry instead
    std::vector<uint8_t> signs;     // and for each eight weights their sign bits, or 1 for a negative shift
};

class Rounder {
public:
    virtual ~Rounder() = default;

    // Called first for each batch. Gives the size of each group, to which the scales that are tried are relative.
    virtual Lanes start(const Groups& groups) = 0;
    virtual void measure(const Groups& groups, const Scaling& scaling, Moments& moments) = 0;
    virtual void round(const Groups& groups, const Scaling& scaling, Codes& codes) = 0;
};

// The integers from `lowest` to `highest`, or if there is a table its ascending entries.
struct Levels {
    int lowest = 0;
    int highest = 0;
    std::vector<float> table;
};

// A group's size is its value of largest magnitude, with the sign.
std::unique_ptr<Rounder> make_level_rounder(const Levels& levels, bool has_minimum);

// A codebook of vectors, arranged so that a search shares the work on their halves.
struct Grid {
    enum class Signs {
        free,    // entries are magnitudes, and each weight has a sign bit
        even,    // the same, but each eight weights have an even number of minus signs
        shifted  // entries are -1, 0 or 1, and runs of weights share a shift up or down
    };
    static constexpr int max_halves = 81;

    Grid(std::vector<float> entries, int width, Signs signs, int shift_run = 0);

    int width;
    Signs signs;
    int shift_run;                              // in weights
    std::vector<float> entries;                 // `width` values each
    std::vector<float> alphabet;                // the values that occur, ascending
    std::vector<std::vector<uint8_t>> halves;   // those that occur, spelled in the alphabet
    std::vector<std::vector<uint8_t>> endings;  // the halves that follow each, repeated up to 1 + 4n
    std::vector<uint16_t> entry_of_pair;        // at beginning * max_halves + ending
};

// A group's size is the scale that would suit it if the grid held every vector.
std::unique_ptr<Rounder> make_grid_rounder(const Grid& grid);

// Both give `bound` for a NaN.
inline float at_least(float value, float bound) { return value > bound ? value : bound; }
inline float at_most(float value, float bound) { return value < bound ? value : bound; }

inline float nearest_integer(float value, float lowest, float highest) {
    constexpr float no_fraction = 0x1.8p23f;
    return (at_most(at_least(value, lowest), highest) + no_fraction) - no_fraction;
}

inline float ratio_or_zero(float numerator, float denominator) {
    const float ratio = numerator / denominator;
    return denominator != 0 ? ratio : 0;
}

// level_of(element, lane, value) gives the level, where the value has had its minimum added.
template <bool MINIMUM, class LevelOf>
void sum_moments(const Groups& groups, const Scaling& scaling, Moments& moments, const LevelOf& level_of) {
    constexpr int run = 4;  // elements for each visit to the sums
    Moments sums = {};
    for (int first = 0; first < groups.size(); first += run) {
        const Lanes *values = &groups.values[first], *weights = &groups.weights[first];
        for (int lane = 0; lane < lanes; lane++) {
            float rr = sums.rr[lane], rq = sums.rq[lane], qq = sums.qq[lane], r = 0, q = 0;
#pragma GCC unroll 4
            for (int i = 0; i < run; i++) {
                const float value = MINIMUM ? values[i][lane] + scaling.minimum[lane] : values[i][lane];
                const float level = level_of(first + i, lane, value), rest = value - scaling.scale[lane] * level;
                const float weighted_rest = weights[i][lane] * rest, weighted_level = weights[i][lane] * level;
                rr += weighted_rest * rest;
                rq += weighted_rest * level;
                qq += weighted_level * level;
                r += weighted_rest;
                q += weighted_level;
            }
            sums.rr[lane] = rr, sums.rq[lane] = rq, sums.qq[lane] = qq;
            if constexpr (MINIMUM) sums.r[lane] += r, sums.q[lane] += q;
        }
    }
    moments = sums;
}

}  // namespace skiff::quantize
