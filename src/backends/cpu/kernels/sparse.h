// Hyper-connections, the indexer and sparse attention. Heads lie along the lanes, so that a key is read once for all.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace skiff::cpu {
namespace {

inline void gated_sum(const float* x, const float* gates, int64_t streams, int64_t width, float scale, float* y) {
    for (int64_t column = 0; column < width; column += lanes) {
        const int64_t count = width - column;
        F32 sum = {};
        for (int64_t at = column; at < streams * width; at += width)
            sum = multiply_add(load_some(x + at, count), sigmoid(load_some(gates + at, count)), sum);
        store_some(y + column, sum * scale, count);
    }
}

inline void add_scaled(const float* x, float factor, const float* addend, int64_t width, float* y) {
    for (int64_t i = 0; i < width; i += lanes) {
        const F32 before = addend ? load_some(addend + i, width - i) : F32{};
        store_some(y + i, multiply_add(load_some(x + i, width - i), splat(factor), before), width - i);
    }
}

template <Format FORMAT>
void widen_floats(const std::byte* row, int64_t width, float* values) {
    constexpr int bytes = FORMAT == Format::f32 ? 4 : 2;
    int64_t i = 0;
    for (; i + lanes <= width; i += lanes) store(values + i, load_floats<FORMAT>(row + i * bytes));
    if (i == width) return;
    std::byte rest[lanes * bytes] = {};
    std::memcpy(rest, row + i * bytes, (width - i) * bytes);
    store_some(values + i, load_floats<FORMAT>(rest), width - i);
}

struct RowBlock : HostBlock {};  // for internal linkage

template <class Accessor>
void widen_blocks(const std::byte* row, int64_t width, float* values) {
    constexpr BlockTraits traits = Accessor::traits;
    for (const float* end = values + width; values < end; values += traits.block_elements, row += traits.block_bytes) {
        uint32_t codes[traits.block_elements / 4];
        SKIFF_UNROLL
        for (uint32_t quad = 0; quad < traits.block_elements / 4; quad++)
            store_little(codes + quad, Accessor::codes(RowBlock{{row}}, quad));
        const float scale = Accessor::block_scale(RowBlock{{row}});
        for (int i = 0; i < traits.block_elements; i += lanes) {
            U32 levels = load_bytes(reinterpret_cast<const std::byte*>(codes) + i);
            if constexpr (traits.has_table()) levels = look_up(Accessor::traits.table.data(), levels) & 255;
            F32 value = to_float(levels - traits.code_zero) * scale;
            if constexpr (traits.has_minimum) value -= Accessor::block_minimum(RowBlock{{row}});
            store(values + i, value);
        }
    }
}

inline WidenRow row_widener(Format format) {
    if (format == Format::f32) return widen_floats<Format::f32>;
    if (format == Format::f16) return widen_floats<Format::f16>;
    if (format == Format::bf16) return widen_floats<Format::bf16>;
    WidenRow found = nullptr;
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        if constexpr (CacheBlock::suits(Accessor::traits)) found = widen_blocks<Accessor>;
    });
    return found;
}

// sums[row][head] += left[row * row_stride + i * depth_stride] * right[i][head], for every i below `depth`.
struct HeadProduct {
    const float* left;
    int64_t rows, row_stride, depth, depth_stride;
    const float* right;
    int64_t heads;
    float* sums;
};

template <int VECTORS>
void multiply_head_vectors(const HeadProduct& work, int64_t head) {
    const auto [left, rows, row_stride, depth, depth_stride, right, heads, sums] = work;
    for (int64_t row = 0; row < rows; row += head_tile_rows) {
        F32 totals[head_tile_rows][VECTORS];
        SKIFF_UNROLL
        for (int r = 0; r < head_tile_rows; r++)
            for (int v = 0; v < VECTORS; v++) totals[r][v] = load(sums + (row + r) * heads + head + v * lanes);
        SKIFF_KEEP_ROLLED
        for (int64_t i = 0; i < depth; i++) {
            SKIFF_UNROLL
            for (int r = 0; r < head_tile_rows; r++) {
                const F32 factor = splat(left[(row + r) * row_stride + i * depth_stride]);
                SKIFF_UNROLL
                for (int v = 0; v < VECTORS; v++)
                    totals[r][v] = multiply_add(factor, load(right + i * heads + head + v * lanes), totals[r][v]);
            }
        }
        SKIFF_UNROLL
        for (int r = 0; r < head_tile_rows; r++)
            for (int v = 0; v < VECTORS; v++) store(sums + (row + r) * heads + head + v * lanes, totals[r][v]);
    }
}

inline void multiply_heads(const HeadProduct& work) {
    constexpr int vectors = vector_registers / 2 / head_tile_rows;
    int64_t head = 0;
    for (; head + vectors * lanes <= work.heads; head += vectors * lanes) multiply_head_vectors<vectors>(work, head);
    for (; head < work.heads; head += lanes) multiply_head_vectors<1>(work, head);
}

inline void multiply_keys(const KeyTile& tile) {
    std::fill_n(tile.products, round_up(tile.count, head_tile_rows) * tile.heads, 0.0f);
    multiply_heads({tile.keys, tile.count, tile.stride, tile.width, 1, tile.queries, tile.heads, tile.products});
}

inline void index_keys(const KeyTile& tile, const IndexScores& result) {
    multiply_keys(tile);
    for (int64_t key = 0; key < tile.count; key++) {
        float* products = tile.products + key * tile.heads;
        for (int64_t head = 0; head < tile.heads; head += lanes)
            store(products + head, larger(load(products + head), F32{}) * load(result.weights + head));
        for (int64_t token = 0; token < result.tokens; token++, products += result.heads) {
            F32 sums = {};
            int64_t head = 0;
            for (; head + lanes <= result.heads; head += lanes) sums += load(products + head);
            float score = head > 0 ? sum_of_lanes(sums) : 0;
            for (; head < result.heads; head++) score += products[head];
            result.scores[token * result.stride + key] = score;
        }
    }
}

inline void attend_keys(const KeyTile& tile, const float* values, int64_t value_size, const RunningSoftmax& state) {
    multiply_keys(tile);
    const int64_t heads = tile.heads;
    for (int64_t head = 0; head < heads; head += lanes) {
        float *first = tile.products + head, *end = first + tile.count * heads;
        const F32 before = load(state.maxima + head);
        F32 maxima = before;
        for (const float* at = first; at < end; at += heads) maxima = larger(load(at), maxima);
        const F32 shift = maxima == -INFINITY ? F32{} : maxima, kept = exp_unchecked(before - shift);
        F32 totals = load(state.totals + head) * kept;
        for (float* at = first; at < end; at += heads) {
            const F32 weights = exp_unchecked(load(at) - shift);
            store(at, weights);
            totals += weights;
        }
        store(state.maxima + head, maxima);
        store(state.totals + head, totals);
        for (int64_t at = head; at < value_size * heads; at += heads)
            store(state.sums + at, load(state.sums + at) * kept);
    }
    multiply_heads({values, value_size, 1, tile.count, tile.stride, tile.products, heads, state.sums});
}

constexpr SparseRoutines sparse_routines = {gated_sum, add_scaled, row_widener, index_keys, attend_keys};

}  // namespace
}  // namespace skiff::cpu
