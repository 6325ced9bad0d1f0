#pragma once

#include "kernels/portable/launch.h"
#include "kernels/strips.h"

namespace skiff::portable {

// Every block format's groups are whole runs, so a run has one scale.
constexpr int run_length = 16;
constexpr int run_words = run_length / 2;  // in f16
constexpr int chunk_runs = Strips::chunk_columns / run_length;
using Run = std::vector<F32>;

template <class S>
Four<S> four_of(const std::vector<S>& run, int first) {
    return {run[first], run[first + 1], run[first + 2], run[first + 3]};
}

// A run as pairs of f16.
using Halves = std::vector<U32>;
Halves to_halves(const Run& run);

// The range of f16 is narrow, so rows enter tiles in a unit: the power of two in which their largest magnitude lies
// between 2^14 and 2^15.
inline F32 unit_for(F32 largest) { return float_from_bits((max(bits_of(largest) >> 23, 15) - 14) << 23); }
inline F32 inverse_of_unit(F32 unit) { return float_from_bits((254 << 23) - bits_of(unit)); }
// For an image's unit. In that of an infinite pixel, all the others would round to zero.
inline F32 finite_magnitude(F32 x) { return choose((bits_of(x) & 0x7fffffffu) < 0x7f800000u, abs(x), F32(0)); }

// A run of a block format. Element i is scale * (byte i of the levels - zero) + shift.
struct CodedRun {
    Four<U32> levels;
    int level_bits, zero;
    F32 scale;
    std::optional<F32> shift;

    F32 offset() const { return fma(scale, -zero, shift.value_or(0)); }  // what a level of 0 stands for
    // The same values, from levels that dot_i8() can take.
    CodedRun with_signed_levels() const;
    Run values() const;
    // The values times `factor`, in half the instructions, to within 2^-9 of the step between levels.
    Run rough_values(F32 factor) const;
};

// Stored bytes in registers, from `phase` bytes into the first word. Decoding them takes no address arithmetic.
struct HeldBlocks {
    Format format;
    std::vector<U32> words;
    int phase = 0;

    CodedRun coded(int run) const;
};

// An input in any format, read as rows of its last axis and decoded to f32.
class Matrix {
public:
    static constexpr int block_columns = 32;

    Matrix(Launch& launch, const Job& job, int slot);

    int64_t width() const { return width_; }
    Format format() const { return format_; }

    // `column` is a multiple of run_length below the width. Elements past the width are zero.
    Run load(Index row, U32 column) const;
    CodedRun load_coded(Index row, U32 column) const;  // of a block format
    // Of f32 rows whose width is a multiple of four: the run's quads lie `stride` columns apart, all within the row.
    Run load_spread(Index row, U32 column, int stride) const;
    // Reads nothing and gives zeros unless `wanted` holds and the column is below the width.
    Run load_or_zeros(Bool wanted, Index row, U32 column) const;
    // As load(), for values within the range of f16.
    Halves load_halves(Index row, U32 column) const;

    // For a cache's plane, unless it is f16 and not of whole eights. Past the width, columns of the row repeat.
    HeldBlocks fetch_block(Index row, U32 block) const;
    // For a matrix in strips.
    HeldBlocks fetch_chunk(U32 row, U32 chunk) const;
    F32 magnitude_bound(U32 row) const;

private:
    Index chunk_position(U32 row, U32 chunk) const;
    Run load_floats(Index row, U32 column) const;

    Input<U32> words_;
    Format format_;
    int64_t width_;
    std::optional<Strips> strips_;
};

}  // namespace skiff::portable
