// Latent attention's values, which are the first columns of a page of keys. Panels hold a column in each vector, and
// sums want a token in each, so squares of them are transposed.
#pragma once

#include "backends/cpu/kernels/attention.h"

namespace skiff::cpu {
namespace {

template <int DISTANCE = 1>
SKIFF_INLINE void transpose(F32 (&square)[lanes]) {
    if constexpr (DISTANCE < lanes) {
        const auto stays = (lane_numbers() & DISTANCE) == 0;
        SKIFF_UNROLL
        for (int i = 0; i < lanes; i++) {
            if (i & DISTANCE) continue;
            const F32 upper = square[i], lower = square[i + DISTANCE];
            square[i] = stays ? upper : swap_lanes<DISTANCE>(lower);
            square[i + DISTANCE] = stays ? swap_lanes<DISTANCE>(upper) : lower;
        }
        transpose<2 * DISTANCE>(square);
    }
}

// Readers of `lanes` columns from `first` on, for one vector of a panel's tokens.
template <Format FORMAT>
struct FloatColumns {
    SKIFF_INLINE static void read(const std::byte* panel, int64_t first, int64_t width, int vector,
                                  F32 (&square)[lanes]) {
        SKIFF_UNROLL
        for (int i = 0; i < lanes; i++)
            square[i] = load_floats<FORMAT>(panel + 2 * (std::min(first + i, width - 1) * panel_rows + vector * lanes));
    }
};

template <BlockTraits TRAITS>
struct QuantizedColumns {
    SKIFF_INLINE static void read(const std::byte* panel, int64_t first, int64_t width, int vector,
                                  F32 (&square)[lanes]) {
        first = std::min(first, width - lanes);
        using Block = PanelBlock<Packing{TRAITS}>;
        const Block block = {panel + first / TRAITS.block_elements * Block::size};
        const F32 scale = block.scale(vector);
        const auto first_quad = static_cast<int>(first % TRAITS.block_elements / 4);
        SKIFF_UNROLL
        for (int i = 0; i < lanes; i++) {
            const U32 codes = block.codes(0, first_quad + i / 4, vector);
            square[i] = to_float((codes >> i % 4 * 8 & 255) - TRAITS.code_zero) * scale;
            if constexpr (TRAITS.has_minimum) square[i] -= block.minimum(vector);
        }
    }
};

template <class Columns>
class LatentValues {
public:
    LatentValues(const WeightedValues& work, int64_t column) {
        for (int token = 0; token < work.tokens; token += lanes) {
            const std::byte* panel = work.page + token / panel_rows * work.panel_bytes;
            for (int v = 0; v < value_columns / lanes; v++) {
                F32 square[lanes];
                Columns::read(panel, column + v * lanes, work.width, token % panel_rows / lanes, square);
                transpose(square);
                SKIFF_UNROLL
                for (int i = 0; i < lanes; i++) vectors_[token + i][v] = square[i];
            }
        }
    }

    SKIFF_INLINE void prefetch(int64_t /*token*/) const {}
    SKIFF_INLINE F32 get(int64_t token, int column) const { return vectors_[token][column / lanes]; }

private:
    F32 vectors_[page_tokens][value_columns / lanes];
};

template <class Columns>
void add_latents(const WeightedValues& work) {
    for (int64_t column = 0; column < work.width; column += value_columns) {
        const LatentValues<Columns> values(work, column);
        for (int64_t row = 0; row < work.rows; row += query_tile) add_value_rows<query_tile>(values, work, row, column);
    }
}

inline AddValues latent_sum(Format format) {
    if (format == Format::f16) return add_latents<FloatColumns<Format::f16>>;
    if (format == Format::bf16) return add_latents<FloatColumns<Format::bf16>>;
    AddValues found = nullptr;
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        if constexpr (CacheBlock::suits(Accessor::traits)) found = add_latents<QuantizedColumns<Accessor::traits>>;
    });
    return found;
}

}  // namespace
}  // namespace skiff::cpu
