// Tiles for formats whose weights come from a codebook, which each block of threads keeps in shared memory.
//
// The host prints a Grid, with the constants used below and words(), its entries as this file wants them:
//
//   with signs    a byte for each magnitude
//   with a shift  a word for each index and shift. It holds (level + 9) / 2 in nibbles, pair p in nibbles p and p + 4.
#pragma once

#include "narrow_tiles.cuh"

// In the order of GridSigns.
enum { ALL_SIGNS, EVEN_SIGNS, OCTET_SHIFT, GROUP_SHIFT };

// A lane's bits are a word of signs for each of its four runs, if there are any, and then each run's record: indices,
// group scales and the group's shift. An octet's shift is the top bit of its index.
//
// In a word of signs, byte e is for element e of each quad. Even signs need not be stored for the top nibble, so the
// first group scale lies there.
template <class Grid>
struct GridRecords {
    static constexpr bool SIGNED = Grid::SIGNS <= EVEN_SIGNS;
    static constexpr int ENTRIES = 32 / Grid::ENTRY_ELEMENTS, GROUPS = 32 / Grid::GROUP_ELEMENTS;
    static constexpr int INDEX_BITS = Grid::INDEX_BITS + (Grid::SIGNS == OCTET_SHIFT);
    static constexpr int SCALE_BITS = Grid::SCALE_BITS - 1;  // the lowest is always set
    static constexpr int HIDDEN_SCALES = Grid::SIGNS == EVEN_SIGNS;
    static constexpr int SHIFT_AT = ENTRIES * INDEX_BITS + (GROUPS - HIDDEN_SCALES) * SCALE_BITS;
    static constexpr int RECORD_BITS = SHIFT_AT + (Grid::SIGNS == GROUP_SHIFT);
    static constexpr int LANE_BYTES = (SIGNED ? 16 : 0) + ceil_div(RECORD_BITS, 2);
    static_assert(!HIDDEN_SCALES || SCALE_BITS == 4, "the scale fills the nibble");

    static DEVICE int record_at(int run) { return (SIGNED ? 128 : 0) + run * RECORD_BITS; }
    static DEVICE int index_at(int run, int entry) { return record_at(run) + entry * INDEX_BITS; }
    static DEVICE int scale_at(int run, int group) {
        return group < HIDDEN_SCALES ? 32 * run + 28 : index_at(run, ENTRIES) + (group - HIDDEN_SCALES) * SCALE_BITS;
    }
    // How far a quad's signs lie below the top of their bytes.
    static DEVICE int sign_depth(int quad) { return quad / 2 + (quad % 2 ? 0 : 4); }
};

template <class Grid>
struct GridTiles : PackedUnit<Grid::BLOCK_ELEMENTS, GridRecords<Grid>::LANE_BYTES> {
    using Records = GridRecords<Grid>;
    using Unit = PackedUnit<Grid::BLOCK_ELEMENTS, Records::LANE_BYTES>;
    static constexpr float FACTOR = Records::SIGNED ? 0x1p24f : 0x1p25f;

    static DEVICE void prepare() {
        _Pragma("unroll 4") for (int i = threadIdx.x; i < Grid::WORDS / 4; i += blockDim.x) table()[i] =
            Grid::words()[i];
        __syncthreads();
    }

    class Slab {
    public:
        DEVICE void load(const char* unit, int slab, int lane) {
            codes_.load(unit, lane);
            first_run_ = 2 * slab;
            block_scale_ = Unit::Scales::load(unit + codes_.BYTES, slab, lane);
            UNROLL for (int group = 0; group < Records::GROUPS; group++) {
                const auto twice = [&](int row) {
                    return codes_.field(Records::scale_at(first_run_ + row, group), Records::SCALE_BITS, 1 + 16 * row);
                };
                group_scale_[group] = subtract_pairs(twice(0) | twice(1) | both(F16_1024 + 1), both(F16_1024));
                scale_[group] = multiply_pairs(block_scale_, group_scale_[group]);
            }
        }

        DEVICE void fragment(int step, Pair (&a)[4]) const {
            constexpr Pair SIXTEENTH = both(0x2c00), MINUS_72 = both(0x8000 | 72);
            const Pair scale = scale_[step * 4 / Grid::GROUP_ELEMENTS];
            const Pair upper_scale = multiply_pairs(scale, SIXTEENTH), offset = multiply_pairs(upper_scale, MINUS_72);
            UNROLL for (int row = 0; row < 2; row++) {
                Pair first, second;
                level_pairs(step, row, first, second);
                if constexpr (Records::SIGNED) {
                    a[row] = multiply_pairs(first, repeat(scale, row));
                    a[row + 2] = multiply_pairs(second, repeat(scale, row));
                } else {
                    a[row] = fma_pairs(first, repeat(scale, row), repeat(offset, row));
                    a[row + 2] = fma_pairs(second, repeat(upper_scale, row), repeat(offset, row));
                }
            }
        }

        DEVICE float4 exact(int step, int row) const {
            const float scale = widen(block_scale_, row) * widen(group_scale_[step * 4 / Grid::GROUP_ELEMENTS], row);
            const auto value = [&](Pair pair, int half, float weight) {
                return scale * (Records::SIGNED ? widen(pair, half) : widen(pair, half) / weight - 4.5f * 0x1p-24f);
            };
            Pair first, second;
            level_pairs(step, row, first, second);
            return {value(first, 0, 1), value(first, 1, 1), value(second, 0, 16), value(second, 1, 16)};
        }

    private:
        // With a shift, the second pair counts 16 times.
        DEVICE void level_pairs(int step, int row, Pair& first, Pair& second) const {
            constexpr bool TWO_WORDS = Records::SIGNED && Grid::ENTRY_ELEMENTS == 8;
            const int run = first_run_ + row, at = Records::index_at(run, step * 4 / Grid::ENTRY_ELEMENTS);
            u32 offset = codes_.field(at, Records::INDEX_BITS, TWO_WORDS ? 3 : 2);
            if (Grid::SIGNS == GROUP_SHIFT)
                offset |= codes_.field(Records::record_at(run) + Records::SHIFT_AT, 1, 2 + Records::INDEX_BITS);
            const char* entry = reinterpret_cast<const char*>(table()) + offset;
            u32 word;
            if constexpr (TWO_WORDS) {
                const uint2 words = *reinterpret_cast<const uint2*>(entry);
                word = step % 2 ? words.y : words.x;
            } else {
                word = *reinterpret_cast<const u32*>(entry);
            }
            if constexpr (Records::SIGNED) {
                const u32 signs = signs_of(run) << Records::sign_depth(step) & 0x80808080;
                first = __byte_perm(word, signs, 0x5140), second = __byte_perm(word, signs, 0x7362);
            } else {
                word >>= step % 2 * 8;
                first = word & both(0x0f), second = word & both(0xf0);
            }
        }

        // The parity of each column of nibbles turns the hidden scale into the missing signs.
        DEVICE u32 signs_of(int run) const {
            const u32 word = codes_.words[run];
            if (Grid::SIGNS == ALL_SIGNS) return word;
            const u32 halves = word ^ word << 16, bytes = halves ^ halves << 8;
            return word ^ ((bytes ^ bytes << 4) & 0xf0000000);
        }

        typename Unit::Codes codes_;
        int first_run_;
        Pair block_scale_, group_scale_[Records::GROUPS], scale_[Records::GROUPS];
    };

    template <class Source>
    static DEVICE void write(char* unit, const Source& source) {
        Unit::write_runs(unit, source, [](auto& codes, int slab, int row, const auto& from) {
            const int run = 2 * slab + row;
            UNROLL for (int entry = 0; entry < Records::ENTRIES; entry++) {
                const int quad = entry * Grid::ENTRY_ELEMENTS / 4;
                const u32 shift = Grid::SIGNS == OCTET_SHIFT ? from.grid_signs(quad) << Grid::INDEX_BITS : 0;
                codes.set_field(Records::index_at(run, entry), Records::INDEX_BITS, from.grid_index(quad) | shift);
            }
            UNROLL for (int group = 0; group < Records::GROUPS; group++)
                codes.set_field(Records::scale_at(run, group), Records::SCALE_BITS, from.group_scale(group) / 2);
            if (Grid::SIGNS == GROUP_SHIFT)
                codes.set_field(Records::record_at(run) + Records::SHIFT_AT, 1, from.grid_signs(0));
            UNROLL for (int quad = 0; Records::SIGNED && quad < SLAB_STEPS; quad++) {
                const u32 four = (from.grid_signs(quad) & (Grid::SIGNS == EVEN_SIGNS ? 127 : 255)) >> quad % 2 * 4 & 15;
                codes.words[run] |= (four * 0x00204081 & 0x01010101) << (7 - Records::sign_depth(quad));
            }
        });
    }

private:
    static DEVICE uint4* table() {
        __shared__ uint4 words[Grid::WORDS / 4];
        return words;
    }
};
