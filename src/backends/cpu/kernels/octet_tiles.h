// Tiles for Arm's matrix instruction. They need:
//
//   splat_octets(first, second)          eight bytes of each of two tokens, in each 128 bits of a vector
//   multiply_octets(sums, rows, tokens)  in each 128 bits, two rows of eight bytes times those two tokens
//
// So a vector of sums holds either the even or the odd rows, each for two tokens. They stay so until a block ends.
#pragma once

#include "backends/cpu/kernels/signed_panels.h"

namespace skiff::cpu {
namespace {

template <int PARITY, int... LANE>
SKIFF_INLINE U32 interleave(U32 a, U32 b, std::integer_sequence<int, LANE...>) {
    return __builtin_shufflevector(a, b, (LANE / 2 * 2 + PARITY + LANE % 2 * lanes)...);
}

// The even lanes of `a` and `b` in turn, or the odd ones.
SKIFF_INLINE U32 interleave(int parity, U32 a, U32 b) {
    constexpr auto all = std::make_integer_sequence<int, lanes>();
    return parity == 0 ? interleave<0>(a, b, all) : interleave<1>(a, b, all);
}

// Each group has its scales, if there are several groups, and then its octets; each for even and then odd rows.
template <SignedShape SHAPE>
struct Tiles {
    static constexpr int scale_words = SHAPE.groups > 1 ? 2 : 0, group_words = scale_words + SHAPE.quads;
    static constexpr int tokens = 6, words = SHAPE.groups * group_words;

    SKIFF_INLINE static void write_group(std::byte* codes, int group, const U32 (&levels)[SHAPE.quads], U32 scale) {
        codes += group * group_words * panel_word_bytes;
        SKIFF_UNROLL
        for (int word = 0; word < scale_words; word++)
            store(codes + word * panel_word_bytes, interleave(word, scale, scale));
        SKIFF_UNROLL
        for (int word = 0; word < SHAPE.quads; word++)
            store(codes + (scale_words + word) * panel_word_bytes,
                  interleave(word % 2, levels[word & ~1], levels[word | 1]));
    }

    SKIFF_INLINE static void multiply(const std::byte* codes, const SignedInput<SHAPE>* x,
                                      U32 (&sums)[tokens][panel_vectors]) {
        U32 scaled[pairs][parts] = {};
        SKIFF_KEEP_ROLLED
        for (int group = 0; group < SHAPE.groups; group++, codes += group_words * panel_word_bytes) {
            U32 dots[pairs][parts] = {};
            SKIFF_UNROLL
            for (int octet = 0; octet < SHAPE.quads / 2; octet++) {
                const std::byte* rows = codes + (scale_words + 2 * octet) * panel_word_bytes;
                const int at = group * SHAPE.group_elements + 8 * octet;
                SKIFF_UNROLL
                for (int pair = 0; pair < pairs; pair++) {
                    const U32 both = splat_octets(codes_of(x[2 * pair]) + at, codes_of(x[2 * pair + 1]) + at);
                    SKIFF_UNROLL
                    for (int part = 0; part < parts; part++)
                        dots[pair][part] = multiply_octets(dots[pair][part], read(rows, part), both);
                }
            }
            SKIFF_UNROLL
            for (int i = 0; i < pairs * parts; i++) {
                const U32 dot = dots[i / parts][i % parts];
                scaled[i / parts][i % parts] += scale_words > 0 ? dot * read(codes, i % parts) : dot;
            }
        }
        SKIFF_UNROLL
        for (int t = 0; t < tokens; t++)
            for (int v = 0; v < panel_vectors; v++)
                sums[t][v] = interleave(t % 2, scaled[t / 2][v], scaled[t / 2][panel_vectors + v]);
    }

private:
    static constexpr int pairs = tokens / 2, parts = 2 * panel_vectors;

    SKIFF_INLINE static U32 read(const std::byte* rows, int part) { return load<U32>(rows + part * vector_bytes); }
};

}  // namespace
}  // namespace skiff::cpu
