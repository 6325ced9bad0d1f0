// The weighted sum of four-bit values, in integers. A row's weights for a page, times a block's scales, are rounded to
// 16 bits. Each of their two bytes then meets the codes of four tokens at a time, which packing.h puts in one word.
#pragma once

#include "backends/cpu/kernels/products.h"

namespace skiff::cpu {
namespace {

// Of one block of each of a page's tokens. Those of unused slots are zero.
struct ValueFactors {
    float scales[page_tokens], offsets[page_tokens];

    SKIFF_INLINE void read(const BlockTraits& traits, const std::byte* block, int64_t tokens) {
        for (int token = 0; token < page_tokens; token += lanes) {
            const auto is_used = to_float(lane_numbers()) < static_cast<float>(tokens - token);
            const F32 own = is_used ? load_f16(block + 2 * token) : F32{};
            store(scales + token, own);
            store(offsets + token, !traits.has_minimum ? own * -static_cast<float>(traits.code_zero)
                                   : is_used           ? load_f16(block + 2 * (page_tokens + token))
                                                       : F32{});
        }
    }
};

// A token's weight times its scale is unit * (256 * high + low), with signed bytes.
struct QuadWeights {
    uint32_t digits[2 * value_quads];  // the high ones, then the low ones
    float unit, offset;                // `offset` is the weighted sum of the tokens' offsets

    // Gives the products in `scaled`.
    SKIFF_INLINE void measure(const float* weights, const ValueFactors& factors, float* scaled) {
        I32 largest = as<I32>(splat(0x1p-100f));
        F32 offsets[2] = {};
        SKIFF_UNROLL
        for (int token = 0; token < page_tokens; token += lanes) {
            const F32 own = load(weights + token), product = own * load(factors.scales + token);
            store(scaled + token, product);
            largest = larger(as<I32>(product) & 0x7fffffff, largest);
            offsets[token / lanes % 2] = multiply_add(own, load(factors.offsets + token), offsets[token / lanes % 2]);
        }
        unit = std::bit_cast<float>(largest_lane(largest)) * (1.0f / (127 * 256));
        offset = sum_of_lanes(offsets[0] + offsets[1]);
    }

    SKIFF_INLINE void round(const float* scaled) {
        constexpr int stride = value_quads / lanes;
        const F32 inverse = splat(1 / unit);
        SKIFF_UNROLL
        for (int v = 0; v < stride; v++) {
            // Adding 128 makes the upper byte the high digit, and the lower one the low digit plus 128.
            const auto raised = [&](int k) {
                return as<U32>(multiply_add(load(scaled + (v + k * stride) * lanes), inverse, splat(rounder + 128)));
            };
            const U32 even = (raised(0) & 0xffff) | raised(2) << 16, odd = (raised(1) & 0xffff) | raised(3) << 16;
            store(digits + v * lanes, as<U32>(as<U16>(even) >> 8) | (odd & 0xff00ff00));
            store(digits + value_quads + v * lanes, (as<U32>(as<U16>(odd) << 8) | (even & 0x00ff00ff)) ^ 0x80808080);
        }
    }
};

// For the columns from `column` on and those 16 further, whose codes share their bytes. Inlined, GCC would spill.
template <int ROWS>
[[gnu::noinline]] void add_value_columns(const std::byte* codes, const QuadWeights (&weights)[ROWS], int column,
                                         float* sums, int64_t sum_stride) {
    using Dot = ByteDot<4>;
    U32 totals[ROWS][2] = {};
    SKIFF_KEEP_ROLLED
    for (size_t first = 0; first < 2 * value_quads; first += Dot::max_quads) {
        const std::byte* quads = codes + first % value_quads * ValuePacking::quad_bytes + 4 * column;
        Dot dots[ROWS][2] = {};
        SKIFF_UNROLL
        for (size_t i = 0; i < Dot::max_quads; i++) {
            const U32 both = load<U32>(quads + i * ValuePacking::quad_bytes);
            const U32 halves[2] = {both & blocks::low_nibbles, both >> 4 & blocks::low_nibbles};
            SKIFF_UNROLL
            for (int row = 0; row < ROWS; row++) {
                const U32 bytes = splat_word(weights[row].digits + first + i);
                for (int half = 0; half < 2; half++) dots[row][half].add(halves[half], bytes);
            }
        }
        const U32 multiplier = Dot::multiplier(U32{} + (first < value_quads ? 256 : 1), 0);
        SKIFF_UNROLL
        for (int i = 0; i < 2 * ROWS; i++) totals[i / 2][i % 2] += dots[i / 2][i % 2].times(multiplier);
    }
    SKIFF_UNROLL
    for (int i = 0; i < 2 * ROWS; i++) {
        const QuadWeights& own = weights[i / 2];
        float* at = sums + i / 2 * sum_stride + i % 2 * 16 + column;
        store(at, load(at) + multiply_add(to_float(totals[i / 2][i % 2]), splat(own.unit), splat(own.offset)));
    }
}

template <BlockTraits TRAITS, int ROWS>
void add_value_block(const WeightedValues& work, int64_t first_row, const std::byte* block, const ValueFactors& factors,
                     int64_t first_column) {
    constexpr int row_share = page_tokens * TRAITS.block_bytes / ROWS;
    const std::byte* codes = block + page_tokens * ValuePacking(TRAITS).header_bytes;
    const int64_t sum_stride = round_up(work.width, value_columns);
    QuadWeights weights[ROWS];
    // In two loops, so that no row's rounding waits for its unit.
    float scaled[ROWS][page_tokens];
    SKIFF_KEEP_ROLLED
    for (int row = 0; row < ROWS; row++) {
        prefetch_ahead<row_share>(block + row * row_share, first_row == 0 ? work.lookahead : 0);
        weights[row].measure(work.weights + (first_row + row) * work.weight_stride, factors, scaled[row]);
    }
    SKIFF_KEEP_ROLLED
    for (int row = 0; row < ROWS; row++) weights[row].round(scaled[row]);
    SKIFF_KEEP_ROLLED
    for (int column = 0; column < 16; column += lanes)
        add_value_columns(codes, weights, column, work.sums + first_row * sum_stride + first_column, sum_stride);
}

template <BlockTraits TRAITS>
void add_value_quads(const WeightedValues& work) {
    constexpr int block_bytes = page_tokens * TRAITS.block_bytes;
    const std::byte* block = work.page;
    for (int64_t column = 0; column < work.width; column += CacheBlock::size, block += block_bytes) {
        ValueFactors factors;
        factors.read(TRAITS, block, work.tokens);
        if (work.rows == 1) add_value_block<TRAITS, 1>(work, 0, block, factors, column);
        for (int64_t row = 0; work.rows > 1 && row < work.rows; row += query_tile)
            add_value_block<TRAITS, query_tile>(work, row, block, factors, column);
    }
}

}  // namespace
}  // namespace skiff::cpu
