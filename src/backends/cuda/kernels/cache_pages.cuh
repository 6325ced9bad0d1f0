// The layout of cached keys and values. layouts.h has its size for the host.
//
// A page is [head][4 groups of 16 tokens]. A group is [2 runs of 8 tokens][piece][token][16 bytes], then for a block
// format [block][16 scales]. A piece is eight 16-bit units, and field j of unit i holds its element 8j + i. So masking
// one field of 8 tokens' pieces gives an 8 x 8 matrix of neighbouring elements, an octet, and ldmatrix delivers it
// either way round. Appending a token takes plain stores that touch no other token.
#pragma once

#include "ptx.cuh"

constexpr int PAGE_TOKENS = 64, GROUP_TOKENS = 16;

// BITS is 4 or 8 for blocks of 32 codes around the middle one, or 16 for floats. Elements past SIZE are zero.
// A reader may see only the first SEEN elements, as latent attention does for its values.
template <int BITS, bool IS_BF16, int HEAD_COUNT, int SIZE, int SEEN>
struct CachePages {
    static constexpr bool QUANTIZED = BITS < 16, BF16 = IS_BF16, WHOLE = SEEN == SIZE;
    static constexpr int CODE_BITS = BITS, HEADS = HEAD_COUNT, HEAD_SIZE = SEEN, PADDED_SIZE = round_up(SEEN, 16);
    static constexpr int OCTETS = PADDED_SIZE / 8, PIECE_OCTETS = 16 / BITS, PIECES = OCTETS / PIECE_OCTETS;
    static constexpr int RUN_BYTES = round_up(SIZE, 16) * BITS, SCALES_AT = 2 * RUN_BYTES;
    static constexpr int GROUP_BYTES = SCALES_AT + (QUANTIZED ? SIZE : 0);

    static DEVICE u64 group_offset(int page, int head, int position) {
        return ((u64(page) * HEADS + head) * (PAGE_TOKENS / GROUP_TOKENS) +
                u32(position) % PAGE_TOKENS / GROUP_TOKENS) *
               GROUP_BYTES;
    }
    static DEVICE int piece_offset(int token, int piece) {
        return token / 8 * RUN_BYTES + piece * 128 + token % 8 * 16;
    }
    // Tokens 2t, 2t + 1, 2t + 8 and 2t + 9, which one lane needs, are neighbours.
    static DEVICE int scale_offset(int token, int block) {
        return SCALES_AT + block * 32 + token % 8 / 2 * 8 + token / 8 * 4 + token % 2 * 2;
    }

    // Field `field` of two units, as two values.
    static DEVICE Pair values(u32 units, int field, Pair scales) {
        if constexpr (BITS == 4) {
            // An upper nibble stays where it is, inside the f16 64, whose last place is a 16th.
            constexpr u32 F16_64 = 0x5400;
            const u32 bytes = units >> 8 * (field / 2);
            const Pair codes =
                field % 2 ? subtract_pairs(mask_and_fill(bytes, both(0xf0), both(F16_64)), both(F16_64 + 0x80))
                          : subtract_pairs(mask_and_fill(bytes, both(0x0f), both(F16_1024)), both(F16_1024 + 8));
            return multiply_pairs(codes, scales);
        } else if constexpr (BITS == 8) {
            const Pair biased = __byte_perm(units, both(F16_1024), field ? 0x5351 : 0x5250);
            return multiply_pairs(subtract_pairs(biased, both(F16_1024 + 128)), scales);
        } else {
            return units;
        }
    }
};
