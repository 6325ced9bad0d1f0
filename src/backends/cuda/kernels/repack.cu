// Turns rows in a file's layout into weight tiles, one tile for each block of 16 warps.
//
// From the host: Tiles, SOURCE_BLOCK_BYTES and SOURCE_BF16, and for a block format its accessor.
#include "weight_tiles.cuh"

// The 16 source rows of a tile. Past the matrix's edges lie zeros.
struct SourceTile {
    const u8* bytes;
    int rows, columns, block_elements;

    DEVICE const u8* block(int row, int column) const {
        if (row >= rows || column >= columns) return nullptr;
        return bytes + (u64(row) * columns + column) / block_elements * SOURCE_BLOCK_BYTES;
    }
};

#if QUANTIZED_SOURCE

// The largest of the row's numbers that must fit an f16.
DEVICE u32 largest_magnitude(const SourceTile& source, int row) {
    u32 largest = 0;
    for (int column = lane_id() * Tiles::GROUP_ELEMENTS; column < source.columns;
         column += 32 * Tiles::GROUP_ELEMENTS) {
        const u8* block = source.block(row, column);
        if (!block) break;
        const int group = column % Tiles::BLOCK_ELEMENTS / Tiles::GROUP_ELEMENTS;
        largest = max(largest, magnitude_bits(block_scale(block) * max(abs(group_scale(block, group)), 1)));
        largest = max(largest, magnitude_bits(block_minimum(block)));
    }
    return __reduce_max_sync(ALL_LANES, largest);
}

DEVICE void write_unit(char* unit, const SourceTile& source, int first_column, const float* row_scales) {
    const int lane = lane_id(), g = lane / 4, t = lane % 4;
    u32 fields[2] = {};
    UNROLL for (int slab = 0; slab < Tiles::SLABS; slab++) {
        const int column = first_column + slab * SLAB_COLUMNS + 32 * t, within = column % Tiles::BLOCK_ELEMENTS;
        u32 words[2 * Tiles::CODE_BITS] = {};
        float scales[2] = {}, minimums[2] = {};
        UNROLL for (int row = 0; row < 2; row++) {
            const u8* block = source.block(2 * g + row, column);
            if (!block) continue;
            scales[row] = block_scale(block) * row_scales[2 * g + row];
            minimums[row] = block_minimum(block) * row_scales[2 * g + row];
            UNROLL for (int step = 0; step < SLAB_STEPS; step++) {
                const u32 codes = __byte_perm(block_codes(block, within / 4 + step), 0, 0x3120);
                if (Tiles::HAS_TABLE) {
                    words[step] |= __byte_perm(codes | codes >> 4, 0, 0x4420) << 16 * row;
                    continue;
                }
                const int quad = 2 * step + row;
                int below = 0;
                UNROLL for (int bits = 8; bits > 0; bits /= 2) {
                    if (!(Tiles::CODE_BITS & bits)) continue;
                    const u32 plane = codes >> below & ((1u << bits) - 1) * 0x01010101u;
                    words[2 * below + quad / (8 / bits)] |= plane << quad % (8 / bits) * bits;
                    below += bits;
                }
            }
            UNROLL for (int own = 0; own < Tiles::LANE_GROUPS; own++) {
                const int group = within / Tiles::GROUP_ELEMENTS + own, at = Tiles::field_position(slab, own);
                if constexpr (Tiles::GROUP_SCALE_BITS > 0)
                    fields[row] |= u32(group_scale(block, group) + Tiles::SCALE_BIAS) << at;
                if constexpr (Tiles::GROUP_MINIMUM_BITS > 0)
                    fields[row] |= u32(group_minimum(block, group)) << (at + Tiles::GROUP_SCALE_BITS);
            }
        }
        UNROLL for (int word = 0; word < 2 * Tiles::CODE_BITS; word++) *
            reinterpret_cast<u32*>(unit + slab * Tiles::Codes::BYTES + Tiles::Codes::offset(word, lane)) = words[word];
        if (Tiles::WIDE_BLOCKS && (slab > 0 || t > 0)) continue;
        char* factors = unit + Tiles::factor_offset(slab, lane);
        *reinterpret_cast<Pair*>(factors + Tiles::SCALES_AT) = pack(scales[0], scales[1] / Tiles::ODD_ROW_WEIGHT);
        if (Tiles::HAS_MINIMUM) *reinterpret_cast<Pair*>(factors + Tiles::MINIMUMS_AT) = pack(minimums[0], minimums[1]);
    }
    if (Tiles::FIELD_BITS > 0)
        reinterpret_cast<u32*>(unit + Tiles::LOW_FIELDS_AT)[lane] = __byte_perm(fields[0], fields[1], 0x5410);
    if (Tiles::HIGH_FIELD_BYTES == 4)
        reinterpret_cast<u32*>(unit + Tiles::HIGH_FIELDS_AT)[lane] = __byte_perm(fields[0], fields[1], 0x7632);
    if (Tiles::HIGH_FIELD_BYTES == 2)
        reinterpret_cast<u16*>(unit + Tiles::HIGH_FIELDS_AT)[lane] = __byte_perm(fields[0], fields[1], 0x62);
}

constexpr int SOURCE_BLOCK_ELEMENTS = Tiles::BLOCK_ELEMENTS;

#else

DEVICE float element(const SourceTile& source, int row, int column) {
    const u16* bits = reinterpret_cast<const u16*>(source.block(row, column));
    if (!bits) return 0;
    return SOURCE_BF16 ? __uint_as_float(u32(*bits) << 16) : widen(*bits, 0);
}

DEVICE u32 largest_magnitude(const SourceTile& source, int row) {
    u32 largest = 0;
    for (int column = lane_id(); column < source.columns; column += 32)
        largest = max(largest, magnitude_bits(element(source, row, column)));
    return __reduce_max_sync(ALL_LANES, largest);
}

DEVICE void write_unit(char* unit, const SourceTile& source, int first_column, const float* row_scales) {
    const int lane = lane_id(), g = lane / 4, t = lane % 4;
    for (int step = 0; step < SLAB_STEPS; step++) {
        const auto pair = [&](int row, int offset) {
            const int column = first_column + 32 * t + 4 * step + offset;
            return pack(element(source, row, column) * row_scales[row],
                        element(source, row, column + 1) * row_scales[row]);
        };
        reinterpret_cast<uint4*>(unit)[step * 32 + lane] = {pair(2 * g, 0), pair(2 * g + 1, 0), pair(2 * g, 2),
                                                            pair(2 * g + 1, 2)};
    }
}

constexpr int SOURCE_BLOCK_ELEMENTS = 1;

#endif

extern "C" __global__ void __launch_bounds__(32 * TILE_ROWS)
    repack(const u8* rows, char* tiles, float* row_factors, u64 row_count, u64 columns) {
    __shared__ float row_scales[TILE_ROWS];
    const int warp = warp_id(), first_row = blockIdx.x * TILE_ROWS, units = ceil_div(columns, Tiles::COLUMNS);
    const SourceTile source = {rows + first_row * columns / SOURCE_BLOCK_ELEMENTS * SOURCE_BLOCK_BYTES,
                               int(row_count) - first_row, int(columns), SOURCE_BLOCK_ELEMENTS};
    const RangeScale range(largest_magnitude(source, warp));
    if (lane_id() == 0) {
        row_scales[warp] = range.scale;
        row_factors[first_row + warp] = range.inverse * (Tiles::QUANTIZED ? 0x1p24f : 1);
    }
    __syncthreads();
    for (int unit = warp; unit < units; unit += TILE_ROWS)
        write_unit(tiles + (u64(blockIdx.x) * units + unit) * Tiles::BYTES, source, unit * Tiles::COLUMNS, row_scales);
}
