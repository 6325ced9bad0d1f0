// The sizes of the layouts in kernels/weight_tiles.cuh and kernels/cache_pages.cuh, and their types as source text.
// The text asserts each size, so the two sides cannot drift apart.
#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/tile_formats.h"

namespace skiff::cuda {

constexpr Layout tiles_layout{1}, pages_layout{2};
constexpr int64_t group_tokens = 16;

Layout choose_layout(const TensorType& type, Use use, const Target& target);
int64_t layout_bytes(const TensorType& type);  // of one that is not plain

struct WeightTiles {
    explicit WeightTiles(const TensorType& type);

    Format format;
    int64_t experts;  // 1 for a lone matrix
    int64_t rows, columns;
    int64_t unit_columns, unit_bytes;
    int64_t tiles, units;  // units in one tile

    int64_t factors_offset() const { return experts * tiles * units * unit_bytes; }
    void define_format(Source& source, std::string_view name) const;
    void define_matrix(Source& source, std::string_view name) const;
};

struct CachePages {
    // A reader may see only the start of each head.
    explicit CachePages(const TensorType& type, std::optional<int64_t> seen_size = {});

    Format format;
    int64_t heads, stored_size, head_size, padded_size, group_bytes;

    void define(Source& source, std::string_view name) const;
};

// Its parameters are the plain rows, their tiles, their factors, the row count and the column count. It takes one
// block for each tile.
Launch repack_launch(const WeightTiles& matrix);

}  // namespace skiff::cuda
