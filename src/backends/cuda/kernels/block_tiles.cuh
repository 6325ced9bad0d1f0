// Tiles for block formats whose codes lie in planes of bits.
#pragma once

#include "weight_tiles.cuh"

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
struct BlockTiles : TileDefaults {
    static constexpr bool HAS_TABLE = Table::PRESENT;
    static constexpr int SLABS = SLAB_COUNT, COLUMNS = SLABS * SLAB_COLUMNS;
    static constexpr int SCALE_BIAS = SIGNED_SCALES ? 1 << (SCALE_BITS - 1) : 0;
    static constexpr int LANE_GROUPS = 32 / GROUP;  // in one slab

    // Codes. Quad 2 * step + row is four codes, in the bytes 0, 2, 1, 3. Its bits lie in planes of 8, 4, 2 and 1 bits,
    // lowest bits first; a word of a b-bit plane interleaves 8 / b quads. With a table, each quad is half a word
    // instead.
    using Codes = LaneBytes<8 * BITS>;
    // With four bits, the odd row's nibbles are used where they lie: its codes count 16 times, and its scale a 16th.
    static constexpr int ODD_ROW_WEIGHT = BITS == 4 && !HAS_TABLE ? 16 : 1;

    // Group scales that span more than a byte are floats of four significant bits. With the block's scale in them, they
    // are held as eight bits of an f16.
    static constexpr bool FLOAT_SCALES = SCALE_BITS > 8;
    static constexpr int GROUP_BITS = FLOAT_SCALES ? 8 : SCALE_BITS + MINIMUM_BITS, FLOAT_SHIFT = 7;

    using Factors = BlockPairs<BLOCK, SLABS>;
    static constexpr int SCALES_AT = SLABS * Codes::BYTES,
                         MINIMUMS_AT = SCALES_AT + (FLOAT_SCALES ? 0 : Factors::BYTES);

    // The integer scales and minimums of a lane's groups are one string of bits for each row. The first 16 bits of
    // both rows share a word; the rest share a word too, or a half word if 8 bits are enough.
    static constexpr int FIELD_BITS = SLABS * LANE_GROUPS * GROUP_BITS;
    static constexpr int LOW_FIELDS_AT = MINIMUMS_AT + (MINIMUM ? Factors::BYTES : 0);
    static constexpr int HIGH_FIELDS_AT = LOW_FIELDS_AT + (FIELD_BITS > 0 ? 128 : 0);
    static constexpr int HIGH_FIELD_BYTES = FIELD_BITS > 24 ? 4 : FIELD_BITS > 16 ? 2 : 0;
    static constexpr int BYTES = HIGH_FIELDS_AT + 32 * HIGH_FIELD_BYTES;
    static DEVICE int field_position(int slab, int group) { return (slab * LANE_GROUPS + group) * GROUP_BITS; }
    static_assert(FIELD_BITS <= 32 && (ZERO == 0 || !MINIMUM), "the format does not fit this layout");

    class Slab {
    public:
        DEVICE void load(const char* unit, int slab, int lane) {
            codes_.load(unit + slab * Codes::BYTES, lane);
            const auto word_at = [&](int at) { return *reinterpret_cast<const u32*>(unit + at); };
            if (!FLOAT_SCALES) block_scale_ = Factors::load(unit + SCALES_AT, slab, lane);
            if (MINIMUM) block_minimum_ = Factors::load(unit + MINIMUMS_AT, slab, lane);
            u32 low = 0, high = 0;
            if (FIELD_BITS > 0) low = word_at(LOW_FIELDS_AT + lane * 4);
            if (HIGH_FIELD_BYTES == 4) high = word_at(HIGH_FIELDS_AT + lane * 4);
            if (HIGH_FIELD_BYTES == 2)
                high = __byte_perm(*reinterpret_cast<const u16*>(unit + HIGH_FIELDS_AT + lane * 2), 0, 0x4140);

            constexpr Pair NEGATE = both(0x8000);
            UNROLL for (int group = 0; group < LANE_GROUPS; group++) {
                const int at = field_position(slab, group);
                scale_[group] = FLOAT_SCALES ? field(low, high, at, GROUP_BITS) << FLOAT_SHIFT : block_scale_;
                if constexpr (SCALE_BITS > 0 && !FLOAT_SCALES) {
                    group_scale_[group] =
                        subtract_pairs(field(low, high, at, SCALE_BITS) | both(F16_1024), both(F16_1024 + SCALE_BIAS));
                    scale_[group] = multiply_pairs(block_scale_, group_scale_[group]);
                }
                group_minimum_[group] = MINIMUM_BITS > 0 ? field(low, high, at + SCALE_BITS, MINIMUM_BITS) : both(1);
                offset_[group] = MINIMUM ? multiply_pairs(block_minimum_ ^ NEGATE, group_minimum_[group])
                                         : multiply_pairs(scale_[group], (ZERO | ZERO * ODD_ROW_WEIGHT << 16) | NEGATE);
            }
        }

        DEVICE void fragment(int step, Pair (&a)[4]) const {
            const int group = step * 4 / GROUP;
            UNROLL for (int row = 0; row < 2; row++) {
                Pair first, second;
                code_pairs(step, row, first, second);
                a[row] = fma_pairs(first, repeat(scale_[group], row), repeat(offset_[group], row));
                a[row + 2] = fma_pairs(second, repeat(scale_[group], row), repeat(offset_[group], row));
            }
        }

        DEVICE float4 exact(int step, int row) const {
            const int group = step * 4 / GROUP, zero = ZERO * (row ? ODD_ROW_WEIGHT : 1);
            const float scale =
                0x1p-24f * (SCALE_BITS > 0 && !FLOAT_SCALES ? widen(block_scale_, row) * widen(group_scale_[group], row)
                                                            : widen(scale_[group], row));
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
                const u32 levels = Table::look_up(codes_.words[step] >> 16 * row);
                first = __byte_perm(levels, 0, 0x4240), second = __byte_perm(levels, 0, 0x4341);
            } else if constexpr (BITS == 4) {
                const u32 mask = both(row ? 0xf0 : 0x0f);
                first = codes_.words[step] & mask, second = codes_.words[step] >> 8 & mask;
            } else {
                const int quad = 2 * step + row;
                u32 codes = 0;
                int below = 0;
                UNROLL for (int bits = 8; bits > 0; bits /= 2) {
                    if (!(BITS & bits)) continue;
                    const u32 word = codes_.words[2 * below + quad / (8 / bits)];
                    const int shift = quad % (8 / bits) * bits - below;
                    codes |= (shift >= 0 ? word >> shift : word << -shift) & ((1u << bits) - 1 << below) * 0x01010101u;
                    below += bits;
                }
                first = __byte_perm(codes, 0, 0x4240), second = __byte_perm(codes, 0, 0x4341);
            }
        }

        Codes codes_;
        Pair block_scale_, block_minimum_, group_scale_[LANE_GROUPS], group_minimum_[LANE_GROUPS];
        Pair scale_[LANE_GROUPS], offset_[LANE_GROUPS];
    };

    template <class Source>
    static DEVICE void write(char* unit, const Source& source) {
        const int lane = lane_id();
        u32 fields[2] = {};
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            Codes codes;
            float scales[2] = {}, minimums[2] = {};
            UNROLL for (int row = 0; row < 2; row++) {
                const auto run = source.run(slab, row);
                if (!run) continue;
                scales[row] = run.scale(), minimums[row] = run.minimum();
                UNROLL for (int step = 0; step < SLAB_STEPS; step++) add_quad(codes, step, row, run.codes(step));
                UNROLL for (int group = 0; group < LANE_GROUPS; group++) {
                    u32 bits = 0;
                    if (SCALE_BITS > 0) bits = run.group_scale(group) + SCALE_BIAS;
                    if (MINIMUM_BITS > 0) bits |= run.group_minimum(group) << SCALE_BITS;
                    if (FLOAT_SCALES) bits = pack(run.scale() * run.group_scale(group), 0) >> FLOAT_SHIFT;
                    fields[row] |= bits << field_position(slab, group);
                }
            }
            codes.store(unit + slab * Codes::BYTES, lane);
            if (!FLOAT_SCALES)
                Factors::store(unit + SCALES_AT, slab, lane, pack(scales[0], scales[1] / ODD_ROW_WEIGHT));
            if (MINIMUM) Factors::store(unit + MINIMUMS_AT, slab, lane, pack(minimums[0], minimums[1]));
        }
        if (FIELD_BITS > 0)
            reinterpret_cast<u32*>(unit + LOW_FIELDS_AT)[lane] = __byte_perm(fields[0], fields[1], 0x5410);
        if (HIGH_FIELD_BYTES == 4)
            reinterpret_cast<u32*>(unit + HIGH_FIELDS_AT)[lane] = __byte_perm(fields[0], fields[1], 0x7632);
        if (HIGH_FIELD_BYTES == 2)
            reinterpret_cast<u16*>(unit + HIGH_FIELDS_AT)[lane] = __byte_perm(fields[0], fields[1], 0x62);
    }

private:
    static DEVICE void add_quad(Codes& codes, int step, int row, u32 in_order) {
        const u32 bytes = __byte_perm(in_order, 0, 0x3120);
        if constexpr (HAS_TABLE) {
            codes.words[step] |= __byte_perm(bytes | bytes >> 4, 0, 0x4420) << 16 * row;
        } else {
            const int quad = 2 * step + row;
            int below = 0;
            UNROLL for (int bits = 8; bits > 0; bits /= 2) {
                if (!(BITS & bits)) continue;
                const u32 plane = bytes >> below & ((1u << bits) - 1) * 0x01010101u;
                codes.words[2 * below + quad / (8 / bits)] |= plane << quad % (8 / bits) * bits;
                below += bits;
            }
        }
    }
};
