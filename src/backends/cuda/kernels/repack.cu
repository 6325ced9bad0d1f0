// Turns rows in a file's layout into weight tiles, one tile for each block of 16 warps.
//
// From the host: Tiles, BLOCK_ELEMENTS, BLOCK_BYTES and SOURCE_BF16. For a block format also GROUP_ELEMENTS and its
// accessor.
#include "weight_tiles.cuh"

// The 16 source rows of a tile. Past the matrix's edges lie zeros.
struct SourceTile {
    const u8* bytes;
    int rows, columns;

    DEVICE const u8* block(int row, int column) const {
        if (row >= rows || column >= columns) return nullptr;
        return bytes + (u64(row) * columns + column) / BLOCK_ELEMENTS * BLOCK_BYTES;
    }
};

#if QUANTIZED_SOURCE

// The largest of the row's numbers that must fit an f16.
DEVICE u32 largest_magnitude(const SourceTile& source, int row) {
    u32 largest = 0;
    for (int column = lane_id() * GROUP_ELEMENTS; column < source.columns; column += 32 * GROUP_ELEMENTS) {
        const u8* block = source.block(row, column);
        if (!block) break;
        const int group = column % BLOCK_ELEMENTS / GROUP_ELEMENTS;
        largest = max(largest, magnitude_bits(block_scale(block) * max(abs(group_scale(block, group)), 1)));
        largest = max(largest, magnitude_bits(block_minimum(block)));
    }
    return __reduce_max_sync(ALL_LANES, largest);
}

// 32 weights of a row. Quads and groups count from its start, and the block's factors are scaled as the row's.
struct SourceRun {
    const u8* block;
    int first;
    float row_scale;

    DEVICE explicit operator bool() const { return block; }
    DEVICE float scale() const { return block_scale(block) * row_scale; }
    DEVICE float minimum() const { return block_minimum(block) * row_scale; }
    DEVICE int group_scale(int group) const { return ::group_scale(block, first / GROUP_ELEMENTS + group); }
    DEVICE int group_minimum(int group) const { return ::group_minimum(block, first / GROUP_ELEMENTS + group); }
#if GRID_SOURCE
    DEVICE u32 grid_index(int quad) const { return ::grid_index(block, first / 4 + quad); }
    DEVICE u32 grid_signs(int quad) const { return ::grid_signs(block, first / 4 + quad); }
#else
    DEVICE u32 codes(int quad) const { return block_codes(block, first / 4 + quad); }
    DEVICE u32 code_pair(int pair) const { return __byte_perm(codes(pair / 2), 0, pair % 2 ? 0x4342 : 0x4140); }
#endif
};

#else

DEVICE float element_at(const SourceTile& source, int row, int column) {
    const u16* bits = reinterpret_cast<const u16*>(source.block(row, column));
    if (!bits) return 0;
    return SOURCE_BF16 ? __uint_as_float(u32(*bits) << 16) : widen(*bits, 0);
}

DEVICE u32 largest_magnitude(const SourceTile& source, int row) {
    u32 largest = 0;
    for (int column = lane_id(); column < source.columns; column += 32)
        largest = max(largest, magnitude_bits(element_at(source, row, column)));
    return __reduce_max_sync(ALL_LANES, largest);
}

#endif

// One lane's two rows, and its columns of a unit.
struct UnitSource {
    const SourceTile& tile;
    const float* row_scales;
    int first_row, first_column;

#if QUANTIZED_SOURCE
    DEVICE SourceRun run(int slab, int row) const {
        const int column = first_column + slab * SLAB_COLUMNS;
        return {tile.block(first_row + row, column), column % BLOCK_ELEMENTS, row_scales[first_row + row]};
    }
#else
    DEVICE float element(int row, int column) const {
        return element_at(tile, first_row + row, first_column + column) * row_scales[first_row + row];
    }
#endif
};

extern "C" __global__ void __launch_bounds__(32 * TILE_ROWS)
    repack(const u8* rows, char* tiles, float* row_factors, u64 row_count, u64 columns) {
    __shared__ float row_scales[TILE_ROWS];
    const int lane = lane_id(), warp = warp_id();
    const int first_row = blockIdx.x * TILE_ROWS, units = ceil_div(columns, Tiles::COLUMNS);
    const SourceTile source = {rows + first_row * columns / BLOCK_ELEMENTS * BLOCK_BYTES, int(row_count) - first_row,
                               int(columns)};
    const RangeScale range(largest_magnitude(source, warp));
    if (lane == 0) {
        row_scales[warp] = range.scale;
        row_factors[first_row + warp] = range.inverse * Tiles::FACTOR;
    }
    __syncthreads();
    for (int unit = warp; unit < units; unit += TILE_ROWS)
        Tiles::write(tiles + (u64(blockIdx.x) * units + unit) * Tiles::BYTES,
                     UnitSource{source, row_scales, lane / 4 * 2, unit * Tiles::COLUMNS + lane % 4 * 32});
}
