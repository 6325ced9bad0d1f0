#pragma once

#include <map>

#include "backends/cuda/gpu.h"
#include "backends/cuda/layouts.h"

namespace skiff::cuda {

// Fills weights in the tiles layout from the GPU's own memory. Rows are counted through all of a weight's matrices,
// and a run of them starts a tile. It is all work on the stream.
class TileCopier {
public:
    struct Rows {
        Address weight;
        WeightTiles matrix;
        int64_t first;

        Address tiles() const { return weight + first / tile_rows * matrix.units * matrix.unit_bytes; }
        Address factors() const { return weight + matrix.factors_offset() + first * sizeof(float); }
    };

    explicit TileCopier(Gpu& gpu) : gpu_(gpu) {}

    Status repack(Handle stream, const Rows& to, Address plain, int64_t rows);
    Status copy(Handle stream, const Rows& to, const Rows& from, int64_t rows);  // of whole tiles

private:
    Gpu& gpu_;
    std::map<Format, std::pair<Launch, Handle>> kernels_;
};

}  // namespace skiff::cuda
