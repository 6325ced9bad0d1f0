// The three passes of attention over a run of keys: scores, their exponentials, and the weighted sum of values.
#pragma once

#include "backends/cpu/kernels/products.h"
#include "backends/cpu/kernels/value_quads.h"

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
        if constexpr (CacheBlock::suits(Accessor::traits))
            found = product_kernels<query_tile, ShortKernel<PanelBlock<Packing{Accessor::traits}>, query_digits>>;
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
        // Smaller ones count for nothing, and times a block's scale would be subnormal, which is slow.
        const F32 weights = exp_unchecked(load(at) - shift, -60.0f);
        store(at, weights);
        totals += weights;
    }
    return {maximum, sum_of_lanes(totals)};
}

// Readers of `value_columns` columns of a page's values. Columns past the width give values of no meaning.
// get(token, column) gives one vector, for a column that is a constant once loops are unrolled.

template <Format FORMAT>
class FloatValues {
public:
    FloatValues(const WeightedValues& work, int64_t column)
        : rows_(work.page + 2 * column), stride_(2 * work.width), lookahead_(work.lookahead) {
        if (work.width - column >= value_columns) return;
        std::memset(padded_, 0, work.tokens * row_bytes);
        for (int64_t token = 0; token < work.tokens; token++)
            std::memcpy(padded_ + token * row_bytes, rows_ + token * stride_, 2 * (work.width - column));
        rows_ = padded_;
        stride_ = row_bytes;
    }

    SKIFF_INLINE void prefetch(int64_t token) const { prefetch_ahead<row_bytes>(rows_ + token * stride_, lookahead_); }
    SKIFF_INLINE F32 get(int64_t token, int column) const {
        return load_floats<FORMAT>(rows_ + token * stride_ + 2 * column);
    }

private:
    static constexpr int row_bytes = 2 * value_columns;
    const std::byte* rows_;
    int64_t stride_;
    int64_t lookahead_;
    std::byte padded_[page_tokens * row_bytes];
};

template <BlockTraits TRAITS>
class QuantizedValues {
public:
    QuantizedValues(const WeightedValues& work, int64_t column) : lookahead_(work.lookahead) {
        for (int i = 0; i < blocks; i++) {
            const int64_t index = std::min(column / elements + i, work.width / elements - 1);
            const std::byte* block = work.page + index * page_tokens * TRAITS.block_bytes;
            prefetch_ahead<header_bytes * page_tokens>(block, lookahead_);
            for (int token = 0; token < page_tokens; token += lanes) {
                const F32 scales = load_f16(block + 2 * token);
                store(headers_[i] + token, scales);
                store(headers_[i] + page_tokens + token, TRAITS.has_minimum
                                                             ? load_f16(block + 2 * (page_tokens + token))
                                                             : scales * -float{TRAITS.code_zero});
            }
            codes_[i] = block + header_bytes * page_tokens;
        }
    }

    SKIFF_INLINE void prefetch(int64_t token) const {
        for (const std::byte* codes : codes_) prefetch_ahead<code_bytes>(codes + token * code_bytes, lookahead_);
    }
    SKIFF_INLINE F32 get(int64_t token, int column) const {
        const float* header = headers_[column / elements] + token;
        const F32 levels = to_float(level(codes_[column / elements] + token * code_bytes, column % elements));
        return multiply_add(levels, splat(header[0]), splat(header[page_tokens]));
    }

private:
    static constexpr int elements = CacheBlock::size, blocks = value_columns / elements;
    static constexpr int header_bytes = ValuePacking(TRAITS).header_bytes, code_bytes = ValuePacking(TRAITS).code_bytes;
    static constexpr auto table = TRAITS.table;

    SKIFF_INLINE static U32 level(const std::byte* codes, int element) {
        if constexpr (TRAITS.code_bits == 8) return load_bytes(codes + element);
        constexpr int nibble_bytes = elements / 2;
        const U32 both = load_bytes(codes + (code_bytes - nibble_bytes) + element % nibble_bytes);
        const U32 low = element < nibble_bytes ? both & 15 : both >> 4;
        if constexpr (TRAITS.has_table()) return look_up(table.data(), low) & 255;
        if constexpr (TRAITS.code_bits == 5)
            return (splat_word(codes) & (U32{} + 1) << (lane_numbers() + element)) != 0 ? low | 16 : low;
        return low;
    }

    const std::byte* codes_[blocks];
    int64_t lookahead_;
    float headers_[blocks][2 * page_tokens];  // scales, then offsets
};

// Values decoded once for many queries. They stay in the first cache.
class DecodedValues {
public:
    template <class Values>
    SKIFF_INLINE DecodedValues(const Values& source, int64_t tokens) {
        for (int64_t token = 0; token < tokens; token++) {
            source.prefetch(token);
            SKIFF_UNROLL
            for (int v = 0; v < value_columns / lanes; v++) vectors_[token][v] = source.get(token, v * lanes);
        }
    }

    SKIFF_INLINE void prefetch(int64_t /*token*/) const {}
    SKIFF_INLINE F32 get(int64_t token, int column) const { return vectors_[token][column / lanes]; }

private:
    F32 vectors_[page_tokens][value_columns / lanes];
};

// The order of vectors: columns 16 apart are neighbours, since their codes share bytes.
constexpr int column_of(int vector) { return vector * lanes / 32 * 32 + vector % 2 * 16 + vector / 2 * lanes % 16; }

template <int ROWS, class Values>
void add_value_rows(const Values& values, const WeightedValues& work, int64_t first_row, int64_t first_column) {
    constexpr int vectors = std::min(value_columns / lanes, vector_registers / 2 / ROWS);
    const int64_t tokens = work.tokens, weight_stride = work.weight_stride,
                  sum_stride = round_up(work.width, value_columns);
    const float* weights = work.weights + first_row * weight_stride;
    float* sums = work.sums + first_row * sum_stride + first_column;
    SKIFF_UNROLL
    for (int first = 0; first < value_columns / lanes; first += vectors) {
        F32 totals[ROWS][vectors];
        SKIFF_UNROLL
        for (int i = 0; i < ROWS * vectors; i++)
            totals[i / vectors][i % vectors] = load(sums + i / vectors * sum_stride + column_of(first + i % vectors));
        SKIFF_KEEP_ROLLED
        for (int64_t token = 0; token < tokens; token++) {
            if (first == 0) values.prefetch(token);
            F32 value[vectors];
            SKIFF_UNROLL
            for (int v = 0; v < vectors; v++) value[v] = values.get(token, column_of(first + v));
            SKIFF_UNROLL
            for (int row = 0; row < ROWS; row++) {
                const F32 weight = splat(weights[row * weight_stride + token]);
                for (int v = 0; v < vectors; v++) totals[row][v] = multiply_add(weight, value[v], totals[row][v]);
            }
        }
        SKIFF_UNROLL
        for (int i = 0; i < ROWS * vectors; i++)
            store(sums + i / vectors * sum_stride + column_of(first + i % vectors), totals[i / vectors][i % vectors]);
    }
}

template <class Values>
void add_values(const WeightedValues& work) {
    for (int64_t column = 0; column < work.width; column += value_columns) {
        const Values stored(work, column);
        if (work.rows == 1) {
            add_value_rows<1>(stored, work, 0, column);
        } else if (work.rows <= query_tile) {
            add_value_rows<query_tile>(stored, work, 0, column);
        } else {
            const DecodedValues decoded(stored, work.tokens);
            for (int64_t row = 0; row < work.rows; row += query_tile)
                add_value_rows<query_tile>(decoded, work, row, column);
        }
    }
}

inline AddValues value_sum(Format format) {
    if (format == Format::f16) return add_values<FloatValues<Format::f16>>;
    if (format == Format::bf16) return add_values<FloatValues<Format::bf16>>;
    AddValues found = nullptr;
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        if constexpr (CacheBlock::suits(Accessor::traits)) {
            if constexpr (ValuePacking(Accessor::traits).in_quads)
                found = add_value_quads<Accessor::traits>;
            else
                found = add_values<QuantizedValues<Accessor::traits>>;
        }
    });
    return found;
}

}  // namespace
}  // namespace skiff::cpu
