// Tiles for AMX, which adds the products of 16 tokens and 16 rows over up to 64 bytes in one instruction.
//
// Sums leave its registers only through memory. So a long block's levels are multiplied by their group's scale as they
// are unpacked, which takes two planes of bytes, and its sums leave once rather than for each group.
//
// A step multiplies one or two tiles of tokens by two columns of a block: the planes of one vector of rows, or if there
// is one plane, both vectors. Between its instructions, the vector units scale the sums of the step before.
#pragma once

#include "backends/cpu/kernels/signed_panels.h"

namespace skiff::cpu {
namespace {

// GCC 12's intrinsics do not tell the compiler what memory they use.
namespace amx {

struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
};

SKIFF_INLINE void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
SKIFF_INLINE void release() { asm volatile("tilerelease"); }

template <int TILE>
SKIFF_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(TILE));
}
template <int TILE>
SKIFF_INLINE void load(const void* rows, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(TILE), "r"(rows), "r"(stride) : "memory");
}
// For rows that are read once.
template <int TILE>
SKIFF_INLINE void stream(const void* rows, int64_t stride) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(TILE), "r"(rows), "r"(stride) : "memory");
}
template <int TILE>
SKIFF_INLINE void store(void* rows, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(TILE), "r"(rows), "r"(stride) : "memory");
}
template <int SUMS, int TOKENS, int QUADS, bool SIGNED_QUADS>
SKIFF_INLINE void multiply() {
    if constexpr (SIGNED_QUADS)  // NOLINT(bugprone-branch-clone): the check does not read assembly
        asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(TOKENS), "i"(QUADS));
    else
        asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(TOKENS), "i"(QUADS));
}

}  // namespace amx

// A block's quads, and for a long block those of the upper plane after them.
template <SignedShape SHAPE>
class Tiles {
    static constexpr int planes = SHAPE.groups > 1 ? 2 : 1, plane_words = SHAPE.elements / 4;
    // Beside a minimum, levels have at most five bits and scales six, so three bits of a scale fill an unsigned byte.
    // In other formats, a level times its scale has at most 14 bits and a sign.
    static constexpr bool splits_scales = planes == 2 && SHAPE.has_minimum;
    static constexpr int low_bits = splits_scales ? 3 : 7;

public:
    static constexpr int tokens = 16, words = planes * plane_words;

    SKIFF_INLINE static void write_group(std::byte* codes, int group, const U32 (&levels)[SHAPE.quads], U32 scale) {
        std::byte* low = codes + group * SHAPE.quads * panel_word_bytes;
        const I16 factor = as<I16>(scale << 16 | (scale & 0xffff));
        SKIFF_UNROLL
        for (int quad = 0; quad < SHAPE.quads; quad++, low += panel_word_bytes) {
            const U16 pairs = as<U16>(levels[quad]);
            if constexpr (planes == 1) {
                store(low, pairs);
            } else if constexpr (splits_scales) {
                store(low, pairs * as<U16>(factor & 7));
                store(low + plane_bytes, pairs * as<U16>(factor >> low_bits));
            } else {
                const I16 even = (as<I16>(pairs << 8) >> 8) * factor, odd = (as<I16>(pairs) >> 8) * factor;
                store(low, bytes_of(even, odd) & BitPlanes::mask(low_bits));
                store(low + plane_bytes, bytes_of(even >> low_bits, odd >> low_bits));
            }
        }
    }

    static void complete(ProductKernels& kernels) {
        kernels.multiply_unpacked_tile = run;
        kernels.input.min_tiled_tokens = 1;
        kernels.input.tiles_at_once = 2;
        kernels.reused_bytes = 560 << 10;  // unpacked, half of the second cache
    }

private:
    using Block = SignedBlock<Tiles, SHAPE>;
    using Input = SignedInput<SHAPE>;
    static constexpr int depth = std::min(SHAPE.elements, 64), step_vectors = panel_vectors / planes;
    static constexpr int64_t plane_bytes = plane_words * panel_word_bytes;
    static constexpr int64_t column_bytes = planes == 2 ? plane_bytes : vector_bytes;

    // The first four registers are sums, by tile and column.
    static constexpr int token_registers = 4, quad_registers = 6;
    static constexpr amx::Shapes shapes = [] {
        amx::Shapes result;
        for (int i = 0; i < 8; i++) {
            result.rows[i] = i >= quad_registers ? depth / 4 : tokens;
            result.row_bytes[i] = i >= token_registers && i < quad_registers ? depth : vector_bytes;
        }
        return result;
    }();

    struct Step {
        const std::byte* block;  // at its first vector of rows
        const Input* x;          // of the first tile
        int64_t lookahead;       // in the input, which for wide rows comes from the third cache
        float* totals;
        U32 (*sums)[tokens];  // as the registers
    };

    static void run(const Product& product) {
        amx::configure(shapes);
        (product.tiles == 1 ? run_steps<1> : run_steps<2>)(product);
        amx::release();
    }

    // Blocks are outermost, so that their input stays in the first cache for all panels.
    template <int TILES>
    static void run_steps(Product product) {
        const int64_t vectors = product.panel_count * panel_vectors;
        for (int t = 0; t < TILES * tokens; t++)
            for (int64_t v = 0; v < vectors; v++) store(product.output + t * product.output_stride + v * lanes, F32{});

        U32 sums[2][2 * TILES][tokens];
        Step before = {};
        for (int64_t block = 0, turn = 0; block < product.blocks; block++) {
            SKIFF_KEEP_ROLLED
            for (int64_t v = 0; v < vectors; v += step_vectors, turn++) {
                const std::byte* stored = product.panels + (v / panel_vectors * product.blocks + block) * Block::size;
                Step step = {stored + v % panel_vectors * vector_bytes,
                             reinterpret_cast<const Input*>(product.input) + block * tokens,
                             2 * tokens * int64_t{sizeof(Input)} + v % 3 * 128, product.output + v * lanes,
                             sums[turn % 2]};
                if (turn == 0)
                    overlap<TILES, true, false>(product, step, step);
                else
                    overlap<TILES, true, true>(product, step, before);
                before = step;
            }
        }
        overlap<TILES, false, true>(product, before, before);
    }

    // One step's products, and after each an equal share of the scaling for the step before.
    template <int TILES, bool MULTIPLIES, bool SCALES>
    SKIFF_INLINE static void overlap(const Product& product, const Step& step, const Step& before) {
        constexpr int sums = 2 * TILES, products = SHAPE.elements / depth * sums, share = TILES * tokens / products;
        const int64_t tile_inputs = product.blocks * tokens;
        // GCC would keep these in memory if they were const.
        typename Block::Terms first = Block::terms(before.block),
                              last = Block::terms(before.block + (step_vectors - 1) * vector_bytes);
        float* totals = before.totals;
        if constexpr (MULTIPLIES) for_each<sums>([]<int SUM>() { amx::clear<SUM>(); });
        for_each<products>([&]<int INDEX>() __attribute__((always_inline)) {
            if constexpr (MULTIPLIES) multiply<INDEX % sums>(step, tile_inputs, INDEX / sums * depth);
            constexpr int tile = INDEX * share / tokens, start = INDEX * share % tokens;
            SKIFF_UNROLL
            for (int t = start; SCALES && t < start + share; t++, totals += product.output_stride) {
                const Input& x = before.x[tile * tile_inputs + t];
                if constexpr (planes == 2) prefetch_ahead<1>(reinterpret_cast<const std::byte*>(&x), before.lookahead);
                const U32 left = before.sums[2 * tile][t], right = before.sums[2 * tile + 1][t];
                store(totals, first.add(x, planes == 2 ? left + (right << low_bits) : left, load(totals)));
                if constexpr (planes == 1) store(totals + lanes, last.add(x, right, load(totals + lanes)));
            }
        });
        if constexpr (MULTIPLIES)
            for_each<sums>([&]<int SUM>()
                               __attribute__((always_inline)) { amx::store<SUM>(step.sums[SUM], vector_bytes); });
    }

    // Each operand is loaded for the first sum that needs it.
    template <int SUM>
    SKIFF_INLINE static void multiply(const Step& step, int64_t tile_inputs, int element) {
        constexpr int tile = SUM / 2, column = SUM % 2;
        const std::byte* quads = step.block + Block::codes_at + column * column_bytes + element / 4 * panel_word_bytes;
        if constexpr (column == 0)
            amx::load<token_registers + tile>(codes_of(step.x[tile * tile_inputs]) + element, sizeof(Input));
        if constexpr (tile == 0) amx::stream<quad_registers + column>(quads, panel_word_bytes);
        amx::multiply<SUM, token_registers + tile, quad_registers + column, !splits_scales>();
    }

    template <int COUNT, int INDEX = 0, class Body>
    SKIFF_INLINE static void for_each(const Body& body) {
        body.template operator()<INDEX>();
        if constexpr (INDEX + 1 < COUNT) for_each<COUNT, INDEX + 1>(body);
    }

    SKIFF_INLINE static U32 bytes_of(I16 even, I16 odd) { return as<U32>((as<U16>(even) & 255) | as<U16>(odd) << 8); }
};

}  // namespace
}  // namespace skiff::cpu
