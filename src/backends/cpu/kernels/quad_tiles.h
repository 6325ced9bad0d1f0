// Tiles for signed dot products. They need:
//
//   splat_quads(bytes)                 sixteen bytes, in each 128 bits of a vector
//   dot_quad<QUAD>(sum, codes, quads)  as dot_signed, with one quad of those in every lane
#pragma once

#include "backends/cpu/kernels/signed_panels.h"

namespace skiff::cpu {
namespace {

// Each group has its scale, if there are several, and then its quads.
template <SignedShape SHAPE>
struct Tiles {
    static constexpr int scale_words = SHAPE.groups > 1, group_words = scale_words + SHAPE.quads;
    static constexpr int tokens = 6, words = SHAPE.groups * group_words;

    SKIFF_INLINE static void write_group(std::byte* codes, int group, const U32 (&levels)[SHAPE.quads], U32 scale) {
        codes += group * group_words * panel_word_bytes;
        if constexpr (scale_words > 0) store(codes, scale);
        SKIFF_UNROLL
        for (int quad = 0; quad < SHAPE.quads; quad++)
            store(codes + (scale_words + quad) * panel_word_bytes, levels[quad]);
    }

    SKIFF_INLINE static void multiply(const std::byte* codes, const SignedInput<SHAPE>* x,
                                      U32 (&sums)[tokens][panel_vectors]) {
        SKIFF_UNROLL
        for (auto& token : sums) token[0] = token[1] = U32{};
        SKIFF_KEEP_ROLLED
        for (int group = 0; group < SHAPE.groups; group++, codes += group_words * panel_word_bytes) {
            U32 dots[tokens][panel_vectors] = {};
            SKIFF_UNROLL
            for (int first = 0; first < SHAPE.quads; first += 4) {
                U32 quads[tokens];
                SKIFF_UNROLL
                for (int t = 0; t < tokens; t++)
                    quads[t] = splat_quads(codes_of(x[t]) + group * SHAPE.group_elements + 4 * first);
                add_quads(codes + (scale_words + first) * panel_word_bytes, quads, dots);
            }
            SKIFF_UNROLL
            for (int t = 0; t < tokens; t++)
                for (int v = 0; v < panel_vectors; v++)
                    sums[t][v] += scale_words > 0 ? dots[t][v] * load<U32>(codes + v * vector_bytes) : dots[t][v];
        }
    }

private:
    template <int QUAD = 0>
    SKIFF_INLINE static void add_quads(const std::byte* codes, const U32 (&quads)[tokens],
                                       U32 (&dots)[tokens][panel_vectors]) {
        for (int v = 0; v < panel_vectors; v++) {
            const U32 levels = load<U32>(codes + QUAD * panel_word_bytes + v * vector_bytes);
            SKIFF_UNROLL
            for (int t = 0; t < tokens; t++) dots[t][v] = dot_quad<QUAD>(dots[t][v], levels, quads[t]);
        }
        if constexpr (QUAD < 3) add_quads<QUAD + 1>(codes, quads, dots);
    }
};

}  // namespace
}  // namespace skiff::cpu
