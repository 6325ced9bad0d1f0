// The inner loops of hyper-connections, the indexer and sparse attention.
#pragma once

#include "formats/format.h"

namespace skiff::cpu {

constexpr int head_multiple = 16;
constexpr int head_tile_rows = 4;  // buffers of keys, products and sums are padded to a multiple of these rows

// Some decoded keys, and the heads that meet them.
struct KeyTile {
    const float* keys;  // [count, stride]
    int64_t count, width, stride;
    const float* queries;  // [width, heads]
    int64_t heads;         // padded to a head_multiple
    float* products;       // room for [count, heads]
};

// A tile's heads are those of one token after another.
struct IndexScores {
    int64_t tokens, heads;
    const float* weights;
    float* scores;  // [tokens, stride]
    int64_t stride;
};

// By head, and not yet divided by the totals.
struct RunningSoftmax {
    float *maxima, *totals;
    float* sums;  // [value size, heads]
};

using WidenRow = void (*)(const std::byte* row, int64_t width, float* values);

struct SparseRoutines {
    void (*gated_sum)(const float* x, const float* gates, int64_t streams, int64_t width, float scale, float* y);
    // y = x * factor + addend, which may be y or null.
    void (*add_scaled)(const float* x, float factor, const float* addend, int64_t width, float* y);
    WidenRow (*row_widener)(Format);  // for a plain cache
    void (*index_keys)(const KeyTile&, const IndexScores&);
    // The values have the stride of the keys.
    void (*attend_keys)(const KeyTile&, const float* values, int64_t value_size, const RunningSoftmax&);
};

}  // namespace skiff::cpu
