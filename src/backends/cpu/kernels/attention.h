// The three passes of attention over a run of keys: scores, their exponentials, and the weighted sum of values.
#pragma once

#include "backends/cpu/kernels/products.h"

namespace skiff::cpu {
namespace {

// Softmax turns a score's absolute error into a relative one, so with large scores 8-bit queries would be off by
// several percent. They get a second digit.
constexpr int query_digits = 2;

inline ProductKernels key_product(Format format) {
    if (format == Format::f16) return product_kernels<query_tile, FloatKernel<Format::f16>>;
    if (format == Format::bf16) return product_kernels<query_tile, FloatKernel<Format::bf16>>;
    ProductKernels found = {};
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        if constexpr (suits_caches(Accessor::traits))
            found = product_kernels<query_tile, ShortKernel<Packing{Accessor::traits}, query_digits>>;
    });
    return found;
}

inline void adjust_scores(const ScoreRow& row) {
    float* scores = row.scores;
    if (row.soft_cap != 0)
        for (int i = 0; i < row.count; i += lanes)
            store(scores + i, row.soft_cap * tanh(load(scores + i) / row.soft_cap));
    if (row.bias) {
        for (int i = row.visible_begin; i < row.visible_end; i += lanes) {
            const int count = row.visible_end - i;
            const F32 bias = load_some(row.bias + i, count);
            store_some(scores + i, bias == -INFINITY ? bias : load_some(scores + i, count) + row.slope * bias, count);
        }
    } else if (row.slope != 0) {
        for (int i = 0; i < row.count; i += lanes) {
            const F32 distance = to_float(lane_numbers() + static_cast<uint32_t>(i - row.position));
            store(scores + i, load(scores + i) - row.slope * larger(distance, -distance));
        }
    }
    // Overwritten rather than lowered, because unused slots give any score, NaN included.
    std::fill(scores, scores + row.visible_begin, -INFINITY);
    std::fill(scores + row.visible_end, scores + row.count, -INFINITY);
}

inline SoftmaxState exponentiate(const ScoreRow& row) {
    adjust_scores(row);
    float *begin = row.scores, *end = begin + row.count;
    F32 maxima = splat(-INFINITY), totals = {};
    for (const float* at = begin; at < end; at += lanes) maxima = larger(load(at), maxima);
    const float maximum = largest_lane(maxima), shift = maximum == -INFINITY ? 0 : maximum;
    for (float* at = begin; at < end; at += lanes) {
        const F32 weights = exp_unchecked(load(at) - shift);
        store(at, weights);
        totals += weights;
    }
    return {maximum, sum_of_lanes(totals)};
}

// A few columns of a page's values, decoded once for all the queries that share them. It stays in the first cache.
using ValueTile = float[page_tokens][value_columns];

template <Format FORMAT>
struct FloatValues {
    static void decode(const WeightedValues& work, int64_t column, ValueTile& tile) {
        const int64_t tokens = work.tokens, width = work.width,
                      count = std::min<int64_t>(value_columns, width - column);
        const std::byte* row = work.page + 2 * column;
        std::byte padded[2 * value_columns] = {};
        for (int64_t token = 0; token < tokens; token++, row += 2 * width) {
            if (count < value_columns) std::memcpy(padded, row, 2 * count);
            const std::byte* source = count < value_columns ? padded : row;
            for (int i = 0; i < value_columns; i += lanes) store(tile[token] + i, load_floats<FORMAT>(source + 2 * i));
        }
    }
};

template <BlockTraits TRAITS>
struct QuantizedValues {
    static constexpr int elements = value_block_elements, code_bytes = elements * TRAITS.code_bits / 8;

    static void decode(const WeightedValues& work, int64_t column, ValueTile& tile) {
        for (int offset = 0; offset < value_columns; offset += elements) {
            if (column + offset < work.width) {
                const int64_t block = (column + offset) / elements;
                decode_block(work.page + block * page_tokens * TRAITS.block_bytes, work.tokens, offset, tile);
            } else {
                for (float* row : tile) std::fill_n(row + offset, elements, 0.0f);
            }
        }
    }

    SKIFF_INLINE static void decode_block(const std::byte* block, int64_t tokens, int offset, ValueTile& tile) {
        float scales[page_tokens];
        for (int token = 0; token < page_tokens; token += lanes) store(scales + token, load_f16(block + 2 * token));
        const std::byte* codes = block + 2 * page_tokens;
        for (int64_t token = 0; token < tokens; token++, codes += code_bytes) {
            SKIFF_UNROLL
            for (int i = 0; i < elements; i += lanes) {
                U32 code = load_bytes(codes + i % code_bytes);
                if constexpr (TRAITS.code_bits == 4) code = i < code_bytes ? code & 15 : code >> 4;
                store(tile[token] + offset + i, to_float(code - TRAITS.code_zero) * scales[token]);
            }
        }
    }
};

template <int ROWS>
SKIFF_INLINE void add_value_tile(const ValueTile& tile, int64_t tokens, const float* weights, int64_t weight_stride,
                                 float* sums, int64_t sum_stride) {
    constexpr int vectors = std::min(value_columns / lanes, vector_registers / 2 / ROWS);
    for (int column = 0; column < value_columns; column += vectors * lanes) {
        F32 totals[ROWS][vectors];
        SKIFF_UNROLL
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < vectors; v++) totals[row][v] = load(sums + row * sum_stride + column + v * lanes);
        SKIFF_KEEP_ROLLED
        for (int64_t token = 0; token < tokens; token++) {
            SKIFF_UNROLL
            for (int row = 0; row < ROWS; row++) {
                const F32 weight = splat(weights[row * weight_stride + token]);
                for (int v = 0; v < vectors; v++)
                    totals[row][v] = multiply_add(weight, load(tile[token] + column + v * lanes), totals[row][v]);
            }
        }
        SKIFF_UNROLL
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < vectors; v++) store(sums + row * sum_stride + column + v * lanes, totals[row][v]);
    }
}

template <class Values>
void add_values(const WeightedValues& work) {
    const int64_t stride = round_up(work.width, value_columns);
    alignas(64) ValueTile tile;
    for (int64_t column = 0; column < work.width; column += value_columns) {
        Values::decode(work, column, tile);
        for (int64_t row = 0; row < work.rows; row += query_tile) {
            const float* weights = work.weights + row * work.weight_stride;
            float* sums = work.sums + row * stride + column;
            if (work.rows - row == 1)
                add_value_tile<1>(tile, work.tokens, weights, work.weight_stride, sums, stride);
            else
                add_value_tile<query_tile>(tile, work.tokens, weights, work.weight_stride, sums, stride);
        }
    }
}

inline AddValues value_sum(Format format) {
    if (format == Format::f16) return add_values<FloatValues<Format::f16>>;
    if (format == Format::bf16) return add_values<FloatValues<Format::bf16>>;
    AddValues found = nullptr;
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        if constexpr (suits_caches(Accessor::traits)) found = add_values<QuantizedValues<Accessor::traits>>;
    });
    return found;
}

}  // namespace
}  // namespace skiff::cpu
