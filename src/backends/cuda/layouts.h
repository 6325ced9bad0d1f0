// The sizes of the layouts in weight_tiles.cuh, cache_pages.cuh and arrange_filters.cu, and their source text. The text
// asserts each type's size, so the two sides cannot drift apart.
#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/tile_formats.h"
#include "base/numeric.h"

namespace skiff::cuda {

constexpr Layout tiles_layout{1}, pages_layout{2}, filters_layout{3};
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

// A convolution's f16 filters. An octet is eight channels.
struct FilterGroups {
    static constexpr int64_t group_filters = 64, octet_bytes = 16;

    int64_t count, channels, taps;

    static FilterGroups of(const TensorType& type);  // [count, channels, taps..]
    bool suits(const Target& target) const;

    // A chunk has at least a few products for its wait.
    int64_t chunk_octets() const { return taps == 1 ? 8 : 2; }
    int64_t octets() const { return round_up(ceil_div(channels, 8), chunk_octets()); }
    int64_t groups() const { return ceil_div(count, group_filters); }
    int64_t all_octets() const { return groups() * group_filters * octets(); }
    int64_t bytes() const { return all_octets() * taps * octet_bytes; }
    Source constants() const;
};

// Its parameters are the plain filters and their groups.
Launch arranging_launch(const FilterGroups& filters);

// Its parameters are the plain rows, their tiles, their factors, the row count and the column count. It takes one
// block for each tile.
Launch repack_launch(const WeightTiles& matrix);

}  // namespace skiff::cuda
