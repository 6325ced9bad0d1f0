// Tiles for AMX, which adds the products of 16 tokens and 16 rows over up to 64 bytes in one instruction.
//
// Sums leave its registers only through memory. So a long block's levels are multiplied by their group's scale as they
// are unpacked, which takes two planes of bytes, and its sums leave once rather than for each group.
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
template <int TILE>
SKIFF_INLINE void store(void* rows, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(TILE), "r"(rows), "r"(stride) : "memory");
}
template <int SUMS, int TOKENS, int QUADS>
SKIFF_INLINE void multiply() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(TOKENS), "i"(QUADS));
}

}  // namespace amx

// A block's quads, and for a long block those of the upper plane after them.
template <SignedShape SHAPE>
class Tiles {
    static constexpr int planes = SHAPE.groups > 1 ? 2 : 1, plane_words = SHAPE.elements / 4, low_bits = 7;

public:
    static constexpr int tokens = 16, words = planes * plane_words;

    Tiles() { amx::configure(shapes); }
    Tiles(const Tiles&) = delete;
    Tiles& operator=(const Tiles&) = delete;
    ~Tiles() { amx::release(); }

    // No format's level times its group scale is beyond 14 bits and a sign.
    SKIFF_INLINE static void write_group(std::byte* codes, int group, const U32 (&levels)[SHAPE.quads], U32 scale) {
        codes += group * SHAPE.quads * panel_word_bytes;
        const I16 factor = as<I16>(scale << 16 | (scale & 0xffff));
        SKIFF_UNROLL
        for (int quad = 0; quad < SHAPE.quads; quad++, codes += panel_word_bytes) {
            if constexpr (planes == 1) {
                store(codes, levels[quad]);
            } else {
                const I16 even = (as<I16>(as<U16>(levels[quad]) << 8) >> 8) * factor;
                const I16 odd = (as<I16>(levels[quad]) >> 8) * factor;
                store(codes, bytes_of(even, odd) & BitPlanes::mask(low_bits));
                store(codes + plane_words * panel_word_bytes, bytes_of(even >> low_bits, odd >> low_bits));
            }
        }
    }

    SKIFF_INLINE static void multiply(const std::byte* codes, const SignedInput<SHAPE>* x,
                                      U32 (&sums)[tokens][panel_vectors]) {
        U32 upper[tokens][panel_vectors];
        for_each_sum([]<int SUM>() { amx::clear<SUM>(); });
        for (int first = 0; first < SHAPE.elements; first += depth, codes += depth / 4 * panel_word_bytes) {
            amx::load<token_tile>(codes_of(*x) + first, sizeof *x);
            for_each_sum([codes]<int SUM>() {
                constexpr int tile = token_tile + 1 + SUM % 3;
                amx::load<tile>(codes + SUM / 2 * plane_words * panel_word_bytes + SUM % 2 * vector_bytes,
                                panel_word_bytes);
                amx::multiply<SUM, token_tile, tile>();
            });
        }
        for_each_sum([&]<int SUM>() { amx::store<SUM>(&(SUM < 2 ? sums : upper)[0][SUM % 2], sizeof sums[0]); });
        if constexpr (planes == 2) {
            SKIFF_UNROLL
            for (int t = 0; t < tokens; t++)
                for (int v = 0; v < panel_vectors; v++) sums[t][v] += upper[t][v] << low_bits;
        }
    }

private:
    // The first four tiles are sums, by plane and vector. The last three take turns to hold quads.
    static constexpr int depth = std::min(SHAPE.elements, 64), token_tile = 4;
    static constexpr amx::Shapes shapes = [] {
        amx::Shapes result;
        for (int tile = 0; tile < 8; tile++) {
            result.rows[tile] = tile > token_tile ? depth / 4 : tokens;
            result.row_bytes[tile] = tile == token_tile ? depth : vector_bytes;
        }
        return result;
    }();

    template <int SUM = 0, class Body>
    SKIFF_INLINE static void for_each_sum(const Body& body) {
        body.template operator()<SUM>();
        if constexpr (SUM + 1 < planes * panel_vectors) for_each_sum<SUM + 1>(body);
    }

    SKIFF_INLINE static U32 bytes_of(I16 even, I16 odd) { return as<U32>((as<U16>(even) & 255) | as<U16>(odd) << 8); }
};

}  // namespace
}  // namespace skiff::cpu
