#pragma once

#include "kernels/portable/launch.h"

namespace skiff::portable {

// Every block format's groups are whole runs, so a run has one scale.
constexpr int run_length = 16;
using Run = std::vector<F32>;

inline Four<F32> four_of(const Run& run, int first) {
    return {run[first], run[first + 1], run[first + 2], run[first + 3]};
}

// A run as pairs of f16.
using Halves = std::vector<U32>;
Halves to_halves(const Run& run);

// An input in any format, read as rows of its last axis and decoded to f32.
class Matrix {
public:
    Matrix(Launch& launch, const Job& job, int slot)
        : words_(launch.input<U32>(slot)), format_(job.input(slot).format), width_(job.input(slot).width()) {}

    int64_t width() const { return width_; }

    // `column` is a multiple of run_length below the width. Elements past the width are zero.
    Run load(Index row, U32 column) const;
    // Reads nothing and gives zeros unless `wanted` holds and the column is below the width.
    Run load_or_zeros(Bool wanted, Index row, U32 column) const;
    // As load(), for values within the range of f16.
    Halves load_halves(Index row, U32 column) const;

private:
    Run load_floats(Index row, U32 column) const;

    Input<U32> words_;
    Format format_;
    int64_t width_;
};

}  // namespace skiff::portable
