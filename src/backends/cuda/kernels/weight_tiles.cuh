// The layout of weights, which follows from a format's traits alone. layouts.h has its sizes for the host.
//
// A matrix is [tile of 16 rows][unit], then one f32 factor for each row. A unit spans one or two slabs of 128 columns.
// Lane (g, t) owns rows 2g and 2g + 1 of the tile and columns 32t to 32t + 31 of each slab, so it needs the scales of
// its own groups only. Step s of a slab multiplies each lane's columns 4s to 4s + 3; activations are ordered to match.
//
// An integer in the low bits of an f16 is the subnormal integer * 2^-24, so one multiply-add turns two masked codes
// into weights. For their scale to carry the 2^24, each row's f16 scales are multiplied by a power of two that fills
// the f16 range. The row's factor undoes both.
//
// Each kind of tile has, beyond TileDefaults:
//
//   SLABS, COLUMNS, BYTES              of a unit
//   Slab::load(unit, slab, lane)
//   Slab::fragment(step, a)            the A operand of a step
//   Slab::exact(step, row)             the same four values of one row, not rounded to f16
//   write(unit, source)                one lane's part of a unit, from a UnitSource of repack.cu
#pragma once

#include "ptx.cuh"

constexpr int TILE_ROWS = 16, SLAB_COLUMNS = 128, SLAB_STEPS = 8;

struct TileDefaults {
    static constexpr float FACTOR = 0x1p24f;  // from an operand to the scaled weight
    // The whole block calls this before any fragment().
    static DEVICE void prepare() {}
};

// SIZE bytes for each lane, in runs of 16, 8, 4, 2 and 1 that a warp loads without bank conflicts.
template <int SIZE>
struct LaneBytes {
    static constexpr int BYTES = 32 * SIZE, WORDS = ceil_div(SIZE, 4);
    u32 words[WORDS] = {};

    DEVICE void load(const char* bytes, int lane) {
        for_each_run([&](int at, int size) {
            const char* own = bytes + 32 * at + lane * size;
            u32* to = words + at / 4;
            if (size == 16) {
                const uint4 run = *reinterpret_cast<const uint4*>(own);
                to[0] = run.x, to[1] = run.y, to[2] = run.z, to[3] = run.w;
            }
            if (size == 8) {
                const uint2 run = *reinterpret_cast<const uint2*>(own);
                to[0] = run.x, to[1] = run.y;
            }
            if (size == 4) *to = *reinterpret_cast<const u32*>(own);
            if (size == 2) *to = *reinterpret_cast<const u16*>(own);
            if (size == 1) *to = (at % 4 ? *to : 0) | u32(u8(*own)) << at % 4 * 8;
        });
    }
    DEVICE void store(char* bytes, int lane) const {
        for_each_run([&](int at, int size) {
            char* own = bytes + 32 * at + lane * size;
            UNROLL for (int i = 0; i < size / 4; i++) reinterpret_cast<u32*>(own)[i] = words[at / 4 + i];
            if (size == 2) *reinterpret_cast<u16*>(own) = words[at / 4];
            if (size == 1) *own = words[at / 4] >> at % 4 * 8;
        });
    }

    // The field of `size` bits from bit `at`, moved up to bit `to`.
    DEVICE u32 field(int at, int size, int to = 0) const {
        const u32 word = words[at / 32], mask = ((1u << size) - 1) << to;
        const int shift = at % 32 - to;
        if (shift < 0) return word << -shift & mask;
        return (at % 32 + size > 32 ? __funnelshift_r(word, words[at / 32 + 1], shift) : word >> shift) & mask;
    }
    DEVICE void set_field(int at, int size, u32 value) {
        words[at / 32] |= value << at % 32;
        if (at % 32 + size > 32) words[at / 32 + 1] |= value >> (32 - at % 32);
    }

private:
    template <class Use>
    static DEVICE void for_each_run(Use use) {
        UNROLL for (int at = 0; at < SIZE / 16 * 16; at += 16) use(at, 16);
        UNROLL for (int size = 8; size > 0; size /= 2) if (SIZE & size) use(SIZE / (2 * size) * 2 * size, size);
    }
};

// A Pair for the rows 2g and 2g + 1 of each block of a unit, such as their scales.
template <int BLOCK, int SLABS>
struct BlockPairs {
    static constexpr int BYTES = 32 * SLABS * SLAB_COLUMNS / BLOCK;

    static DEVICE Pair load(const char* pairs, int slab, int lane) {
        return *reinterpret_cast<const Pair*>(pairs + offset(slab, lane));
    }
    // Lanes that share a block all have the same pair.
    static DEVICE void store(char* pairs, int slab, int lane, Pair pair) {
        if ((slab * SLAB_COLUMNS + lane % 4 * 32) % BLOCK == 0)
            *reinterpret_cast<Pair*>(pairs + offset(slab, lane)) = pair;
    }

private:
    static DEVICE int offset(int slab, int lane) {
        return BLOCK > SLAB_COLUMNS ? lane / 4 * 4 : (slab * 32 + lane) / (BLOCK / 32) * 4;
    }
};

// f16 and bf16, both held as f16. A slab is the mma fragments of its steps.
struct HalfTiles : TileDefaults {
    static constexpr float FACTOR = 1;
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

    template <class Source>
    static DEVICE void write(char* unit, const Source& source) {
        for (int step = 0; step < SLAB_STEPS; step++) {
            const auto pair = [&](int row, int at) {
                return pack(source.element(row, 4 * step + at), source.element(row, 4 * step + at + 1));
            };
            reinterpret_cast<uint4*>(unit)[step * 32 + lane_id()] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
        }
    }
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
