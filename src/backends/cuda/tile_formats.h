// Which of the kinds of tile in kernels/ holds a weight format, and in what room.
#pragma once

#include <span>
#include <string>

#include "backends/cuda/runtime_compiler.h"
#include "formats/format.h"

namespace skiff::cuda {

constexpr int64_t tile_rows = 16, slab_columns = 128;

struct TileFormat {
    std::string file, type;  // in the kernels' source
    int64_t unit_columns, unit_bytes;
    int64_t table_bytes = 0;  // of static shared memory
};

// Null for a format that no kind holds exactly, and in about its own size.
const TileFormat* find_tile_format(Format format);

// The files that define codebooks, which a TileFormat may name.
std::span<const KernelFile> grid_files();

}  // namespace skiff::cuda
