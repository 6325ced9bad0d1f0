// Moving rows into and out of the layouts that packing.h describes.
#pragma once

#include <span>

#include "base/numeric.h"
#include "graph/type.h"

namespace skiff::cpu {

constexpr Layout panel_layout{1};  // of weights, and of keys, whose pages are whole panels
constexpr Layout value_layout{2};

// A matrix in the panel layout. The last panel is padded with rows of zeros.
struct Panels {
    Format format;
    int64_t width;
    int64_t panel_rows;
    int64_t panel_bytes;

    Panels(const TensorType& type, int64_t rows_per_panel);
    int64_t bytes(int64_t rows) const { return ceil_div(rows, panel_rows) * panel_bytes; }
    // `plain` is the row as a file holds it.
    void write_row(std::byte* matrix, int64_t row, const std::byte* plain) const;
    void decode_row(const std::byte* matrix, int64_t row, float* values) const;
};

// Stores a row of `cache`, counted as in the plain layout, in the cache's own layout. `queries` are as in
// encode_head().
void write_cache_row(const TensorType& cache, int64_t panel_rows, std::byte* pages, int64_t row, const float* values,
                     std::span<const float> queries);

// One page of a cache that is not plain, to and from the plain layout.
void page_to_plain(const TensorType& cache, int64_t panel_rows, const std::byte* page, std::byte* plain);
void page_from_plain(const TensorType& cache, int64_t panel_rows, const std::byte* plain, std::byte* page);

}  // namespace skiff::cpu
