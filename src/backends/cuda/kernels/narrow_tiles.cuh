// Tiles for formats of under two bits a weight, with one scale for a block. A unit has two slabs.
#pragma once

#include "weight_tiles.cuh"

// A unit is LANE_BYTES of codes for each lane, then the blocks' scales.
template <int BLOCK, int LANE_BYTES>
struct PackedUnit : TileDefaults {
    using Codes = LaneBytes<LANE_BYTES>;
    using Scales = BlockPairs<BLOCK, 2>;
    static constexpr int SLABS = 2, COLUMNS = SLABS * SLAB_COLUMNS, BYTES = Codes::BYTES + Scales::BYTES;

protected:
    // Calls add(codes, slab, row, run) for each of this lane's runs of 32 weights.
    template <class Source, class Add>
    static DEVICE void write_runs(char* unit, const Source& source, Add add) {
        Codes codes;
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            float scales[2] = {};
            UNROLL for (int row = 0; row < 2; row++) {
                const auto run = source.run(slab, row);
                if (!run) continue;
                scales[row] = run.scale();
                add(codes, slab, row, run);
            }
            Scales::store(unit + Codes::BYTES, slab, lane_id(), pack(scales[0], scales[1]));
        }
        codes.store(unit, lane_id());
    }
};

// Weights are the scale or its negative. A run is a word, in which pair p has the bits 15 - p and 31 - p.
template <int BLOCK>
struct SignTiles : PackedUnit<BLOCK, 16> {
    using Unit = PackedUnit<BLOCK, 16>;
    static constexpr float FACTOR = 1;

    class Slab {
    public:
        DEVICE void load(const char* unit, int slab, int lane) {
            typename Unit::Codes codes;
            codes.load(unit, lane);
            const Pair scales = Unit::Scales::load(unit + codes.BYTES, slab, lane);
            UNROLL for (int row = 0; row < 2; row++) signs_[row] = codes.words[2 * slab + row],
                                                     scale_[row] = repeat(scales, row);
        }
        DEVICE void fragment(int step, Pair (&a)[4]) const {
            UNROLL for (int i = 0; i < 4; i++) a[i] =
                scale_[i % 2] ^ (signs_[i % 2] << (2 * step + i / 2) & both(0x8000));
        }
        DEVICE float4 exact(int step, int row) const {
            Pair a[4];
            fragment(step, a);
            return {widen(a[row], 0), widen(a[row], 1), widen(a[row + 2], 0), widen(a[row + 2], 1)};
        }

    private:
        u32 signs_[2];
        Pair scale_[2];
    };

    template <class Source>
    static DEVICE void write(char* unit, const Source& source) {
        Unit::write_runs(unit, source, [](auto& codes, int slab, int row, const auto& run) {
            UNROLL for (int p = 0; p < 16; p++) codes.words[2 * slab + row] |= (run.code_pair(p) ^ both(1)) << (15 - p);
        });
    }
};

// Weights are -1, 0 or 1 times the scale. A byte is a fraction of 256 whose first five digits in base three are codes.
// A slab has three words, each with the bytes of five pairs of both rows. The 16th pairs share the last two bytes.
template <int BLOCK>
struct TernaryTiles : PackedUnit<BLOCK, 26> {
    using Unit = PackedUnit<BLOCK, 26>;
    static constexpr float FACTOR = 0x1p16f;

    class Slab {
    public:
        DEVICE void load(const char* unit, int slab, int lane) {
            typename Unit::Codes codes;
            codes.load(unit, lane);
            UNROLL for (int i = 0; i < 3; i++) words_[i] = codes.words[3 * slab + i];
            last_pairs_ = __byte_perm(codes.words[6], 0, 0x4140) << (6 - 4 * slab);
            scale_ = Unit::Scales::load(unit + codes.BYTES, slab, lane);
            offset_ = multiply_pairs(scale_, both(0x8000 | 0x100));
        }
        DEVICE void fragment(int step, Pair (&a)[4]) const {
            UNROLL for (int i = 0; i < 4; i++) a[i] =
                fma_pairs(digits(2 * step + i / 2, i % 2), repeat(scale_, i % 2), repeat(offset_, i % 2));
        }
        DEVICE float4 exact(int step, int row) const {
            const auto value = [&](Pair pair, int half) { return (widen(pair, half) - 0x1p-16f) * widen(scale_, row); };
            const Pair first = digits(2 * step, row), second = digits(2 * step + 1, row);
            return {value(first, 0), value(first, 1), value(second, 0), value(second, 1)};
        }

    private:
        // The codes of a pair, times 256.
        DEVICE Pair digits(int pair, int row) const {
            if (pair == 15) return last_pairs_ << (2 - 2 * row) & both(0x300);
            u32 tripled = __byte_perm(words_[pair / 5], 0, row ? 0x4341 : 0x4240) * 3;
            UNROLL for (int digit = 0; digit < pair % 5; digit++) tripled = (tripled & both(0xff)) * 3;
            return tripled & both(0x300);
        }

        u32 words_[3], last_pairs_;
        Pair scale_, offset_;
    };

    template <class Source>
    static DEVICE void write(char* unit, const Source& source) {
        Unit::write_runs(unit, source, [](auto& codes, int slab, int row, const auto& run) {
            UNROLL for (int i = 0; i < 3; i++) {
                u32 numbers = 0;
                UNROLL for (int digit = 0; digit < 5; digit++) numbers = numbers * 3 + run.code_pair(5 * i + digit);
                const u32 fractions = ceil_div((numbers & 0xffff) * 256, 243) | ceil_div((numbers >> 16) * 256, 243)
                                                                                    << 16;
                codes.words[3 * slab + i] |= fractions << 8 * row;
            }
            codes.words[6] |= __byte_perm(run.code_pair(15), 0, 0x4420) << 2 * (2 * slab + row);
        });
    }
};
