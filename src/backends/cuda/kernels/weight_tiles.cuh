// The layout of weights, which follows from a format's traits alone. layouts.h has its sizes for the host.
//
// A matrix is [tile of 16 rows][unit], then one f32 factor for each row. A unit spans one or two slabs of 128 columns.
// Lane (g, t) owns rows 2g and 2g + 1 of the tile and columns 32t to 32t + 31 of each slab, so it needs the scales of
// its own groups only. Step s of a slab multiplies each lane's columns 4s to 4s + 3; activations are ordered to match.
//
// An integer in the low bits of an f16 is the subnormal integer * 2^-24, so one multiply-add turns two masked codes
// into weights. For their scale to carry the 2^24, each row's f16 scales are multiplied by a power of two that fills
// the f16 range. The row's factor undoes both.
#pragma once

#include "ptx.cuh"

constexpr int TILE_ROWS = 16, SLAB_COLUMNS = 128, SLAB_STEPS = 8;

// WORDS words for each lane, in runs that a warp loads without bank conflicts.
template <int WORDS>
struct LaneWords {
    static constexpr int BYTES = WORDS * 128, WIDE = WORDS / 4 * 4;
    static_assert(WORDS % 2 == 0, "the last run has two words");

    static DEVICE int offset(int word, int lane) {
        return word < WIDE ? word / 4 * 512 + lane * 16 + word % 4 * 4 : WIDE * 128 + lane * 8 + word % 2 * 4;
    }
    static DEVICE void load(u32 (&words)[WORDS], const char* bytes, int lane) {
        UNROLL for (int i = 0; i < WIDE; i += 4) {
            const uint4 run = *reinterpret_cast<const uint4*>(bytes + offset(i, lane));
            words[i] = run.x, words[i + 1] = run.y, words[i + 2] = run.z, words[i + 3] = run.w;
        }
        if constexpr (WIDE < WORDS) {
            const uint2 run = *reinterpret_cast<const uint2*>(bytes + offset(WIDE, lane));
            words[WIDE] = run.x, words[WIDE + 1] = run.y;
        }
    }
};

// f16 and bf16, both held as f16. A slab is the mma fragments of its steps.
struct HalfTiles {
    static constexpr bool QUANTIZED = false;
    static constexpr int SLABS = 1, COLUMNS = SLAB_COLUMNS, BYTES = TILE_ROWS * COLUMNS * 2;

    class Slab {
    public:
        DEVICE void load(const char* unit, int, int lane) { own_ = unit + lane * 16; }
        DEVICE void fragment(int step, Pair (&a)[4]) const {
            const uint4 run = *reinterpret_cast<const uint4*>(own_ + step * 512);
            a[0] = run.x, a[1] = run.y, a[2] = run.z, a[3] = run.w;
        }
        DEVICE float4 exact(int step, int row) const {
            Pair a[4];
            fragment(step, a);
            return {widen(a[row], 0), widen(a[row], 1), widen(a[row + 2], 0), widen(a[row + 2], 1)};
        }

    private:
        const char* own_;
    };
};

// The levels that 16 codes stand for, a byte each. All zero for a format whose codes are their own levels.
template <u32 A = 0, u32 B = 0, u32 C = 0, u32 D = 0>
struct LevelTable {
    static constexpr bool PRESENT = (A | B | C | D) != 0;

    // From the four codes in the low nibbles to their levels.
    static DEVICE u32 look_up(u32 codes) {
        const u32 low = __byte_perm(A, B, codes), high = __byte_perm(C, D, codes);
        return __byte_perm(low, high, mask_and_fill(codes >> 1, 0x4444, 0x3210));
    }
};

// The parameters are those of BlockTraits, and the slabs in a unit.
template <int BLOCK, int GROUP, int BITS, int ZERO, bool MINIMUM, int SCALE_BITS, bool SIGNED_SCALES, int MINIMUM_BITS,
          class Table, int SLAB_COUNT>
struct BlockTiles {
    static constexpr bool QUANTIZED = true, HAS_MINIMUM = MINIMUM, HAS_TABLE = Table::PRESENT;
    static constexpr int SLABS = SLAB_COUNT, COLUMNS = SLABS * SLAB_COLUMNS;
    static constexpr int BLOCK_ELEMENTS = BLOCK, GROUP_ELEMENTS = GROUP, CODE_BITS = BITS;
    static constexpr int GROUP_SCALE_BITS = SCALE_BITS, GROUP_MINIMUM_BITS = MINIMUM_BITS;
    static constexpr int SCALE_BIAS = SIGNED_SCALES ? 1 << (SCALE_BITS - 1) : 0;
    static constexpr int LANE_GROUPS = 32 / GROUP;  // in one slab

    // Codes. Quad 2 * step + row is four codes, in the bytes 0, 2, 1, 3. Its bits lie in planes of 8, 4, 2 and 1 bits,
    // lowest bits first; a word of a b-bit plane interleaves 8 / b quads. With a table, each quad is half a word
    // instead.
    using Codes = LaneWords<2 * BITS>;
    // With four bits, the odd row's nibbles are used where they lie: its codes count 16 times, and its scale a 16th.
    static constexpr int ODD_ROW_WEIGHT = BITS == 4 && !HAS_TABLE ? 16 : 1;

    // Block scales and minimums are Pairs for the lane's two rows: one for each g if a block spans the unit, or else
    // one for each lane and slab.
    static constexpr bool WIDE_BLOCKS = BLOCK == COLUMNS;
    static constexpr int FACTOR_BYTES = WIDE_BLOCKS ? 32 : SLABS * 128;
    static constexpr int SCALES_AT = SLABS * Codes::BYTES, MINIMUMS_AT = SCALES_AT + FACTOR_BYTES;
    static DEVICE int factor_offset(int slab, int lane) { return WIDE_BLOCKS ? lane / 4 * 4 : slab * 128 + lane * 4; }

    // The integer scales and minimums of a lane's groups are one string of bits for each row. The first 16 bits of
    // both rows share a word; the rest share a word too, or a half word if 8 bits are enough.
    static constexpr int FIELD_BITS = SLABS * LANE_GROUPS * (SCALE_BITS + MINIMUM_BITS);
    static constexpr int LOW_FIELDS_AT = MINIMUMS_AT + (MINIMUM ? FACTOR_BYTES : 0);
    static constexpr int HIGH_FIELDS_AT = LOW_FIELDS_AT + (FIELD_BITS > 0 ? 128 : 0);
    static constexpr int HIGH_FIELD_BYTES = FIELD_BITS > 24 ? 4 : FIELD_BITS > 16 ? 2 : 0;
    static constexpr int BYTES = HIGH_FIELDS_AT + 32 * HIGH_FIELD_BYTES;
    static DEVICE int field_position(int slab, int group) {
        return (slab * LANE_GROUPS + group) * (SCALE_BITS + MINIMUM_BITS);
    }
    static_assert(FIELD_BITS <= 32 && (ZERO == 0 || !MINIMUM), "the format does not fit this layout");

    class Slab {
    public:
        DEVICE void load(const char* unit, int slab, int lane) {
            Codes::load(words_, unit + slab * Codes::BYTES, lane);
            const auto word_at = [&](int at) { return *reinterpret_cast<const u32*>(unit + at); };
            block_scale_ = word_at(SCALES_AT + factor_offset(slab, lane));
            if (MINIMUM) block_minimum_ = word_at(MINIMUMS_AT + factor_offset(slab, lane));
            u32 low = 0, high = 0;
            if (FIELD_BITS > 0) low = word_at(LOW_FIELDS_AT + lane * 4);
            if (HIGH_FIELD_BYTES == 4) high = word_at(HIGH_FIELDS_AT + lane * 4);
            if (HIGH_FIELD_BYTES == 2)
                high = __byte_perm(*reinterpret_cast<const u16*>(unit + HIGH_FIELDS_AT + lane * 2), 0, 0x4140);

            constexpr Pair NEGATE = both(0x8000);
            UNROLL for (int group = 0; group < LANE_GROUPS; group++) {
                const int at = field_position(slab, group);
                scale_[group] = block_scale_;
                if (SCALE_BITS > 0) {
                    group_scale_[group] =
                        subtract_pairs(field(low, high, at, SCALE_BITS) | both(F16_1024), both(F16_1024 + SCALE_BIAS));
                    scale_[group] = multiply_pairs(block_scale_, group_scale_[group]);
                }
                group_minimum_[group] = MINIMUM_BITS > 0 ? field(low, high, at + SCALE_BITS, MINIMUM_BITS) : both(1);
                offset_[group] = MINIMUM ? multiply_pairs(block_minimum_ ^ NEGATE, group_minimum_[group])
                                         : multiply_pairs(scale_[group], (ZERO | ZERO * ODD_ROW_WEIGHT << 16) | NEGATE);
            }
        }

        // The A operand of a step.
        DEVICE void fragment(int step, Pair (&a)[4]) const {
            const int group = step * 4 / GROUP;
            UNROLL for (int row = 0; row < 2; row++) {
                Pair first, second;
                code_pairs(step, row, first, second);
                a[row] = fma_pairs(first, repeat(scale_[group], row), repeat(offset_[group], row));
                a[row + 2] = fma_pairs(second, repeat(scale_[group], row), repeat(offset_[group], row));
            }
        }

        // The same four values of one row, not rounded to f16.
        DEVICE float4 exact(int step, int row) const {
            const int group = step * 4 / GROUP, zero = ZERO * (row ? ODD_ROW_WEIGHT : 1);
            const float scale =
                widen(block_scale_, row) * (SCALE_BITS > 0 ? widen(group_scale_[group], row) : 1) * 0x1p-24f;
            const float minimum = MINIMUM ? widen(block_minimum_, row) * widen(group_minimum_[group], row) : 0;
            const auto value = [&](u32 code) { return __fmul_rn(scale, int(code) - zero) - minimum; };
            Pair first, second;
            code_pairs(step, row, first, second);
            return {value(first & 0xffff), value(first >> 16), value(second & 0xffff), value(second >> 16)};
        }

    private:
        static DEVICE Pair field(u32 low, u32 high, int at, int bits) {
            const u32 mask = both((1 << bits) - 1);
            if (at + bits <= 16) return low >> at & mask;
            if (at >= 16) return high >> (at - 16) & mask;
            const u32 from_low = both((1 << (16 - at)) - 1);
            return (low >> at & from_low) | (high << (16 - at) & (mask ^ from_low));
        }

        DEVICE void code_pairs(int step, int row, Pair& first, Pair& second) const {
            if constexpr (HAS_TABLE) {
                const u32 levels = Table::look_up(words_[step] >> 16 * row);
                first = __byte_perm(levels, 0, 0x4240), second = __byte_perm(levels, 0, 0x4341);
            } else if constexpr (BITS == 4) {
                const u32 mask = both(row ? 0xf0 : 0x0f);
                first = words_[step] & mask, second = words_[step] >> 8 & mask;
            } else {
                const int quad = 2 * step + row;
                u32 codes = 0;
                int below = 0;
                UNROLL for (int bits = 8; bits > 0; bits /= 2) {
                    if (!(BITS & bits)) continue;
                    const u32 word = words_[2 * below + quad / (8 / bits)];
                    const int shift = quad % (8 / bits) * bits - below;
                    codes |= (shift >= 0 ? word >> shift : word << -shift) & ((1u << bits) - 1 << below) * 0x01010101u;
                    below += bits;
                }
                first = __byte_perm(codes, 0, 0x4240), second = __byte_perm(codes, 0, 0x4341);
            }
        }

        u32 words_[2 * BITS];
        Pair block_scale_, block_minimum_, group_scale_[LANE_GROUPS], group_minimum_[LANE_GROUPS];
        Pair scale_[LANE_GROUPS], offset_[LANE_GROUPS];
    };
};

// A stack of EXPERTS matrices, each of whole tiles, is laid out as one matrix of all their rows.
template <class Tiles, int ROW_COUNT, int COLUMN_COUNT, int EXPERTS>
struct TiledMatrix {
    using Format = Tiles;
    static constexpr int ROWS = ROW_COUNT, TILES = ceil_div(ROWS, TILE_ROWS);
    static constexpr int UNITS = ceil_div(COLUMN_COUNT, Tiles::COLUMNS);  // of one tile

    // A tile past the end stands for the last one, so that callers only need to guard their stores.
    static DEVICE const char* unit(const char* matrix, int tile, int unit, int expert = 0) {
        return matrix + (u64(expert * TILES + min(tile, TILES - 1)) * UNITS + unit) * Tiles::BYTES;
    }
    static DEVICE const float* row_factors(const char* matrix, int expert = 0) {
        return reinterpret_cast<const float*>(matrix + u64(EXPERTS * TILES) * UNITS * Tiles::BYTES) + expert * ROWS;
    }
};
