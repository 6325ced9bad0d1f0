// Loads f32 images into shared memory as f16, in an order in which a convolution is a sum of plain products.
//
// A cell is eight channels, an octet, at one pixel. The pixels of a padded image are dealt into one plane for each
// phase of the strides, and rows and images follow each other there. So all places meet a tap in one plane, and all at
// the same distance from their own cell. The padding after a row or an image doubles as that before the next.
//
// A block takes STRIPS runs of STRIP_CELLS from each plane: one, or one for each row of the windows where those lie far
// apart. They touch at most BLOCK_IMAGES images, and are loaded CHUNK_OCTETS at a time.
//
// From the host, beyond those: Down and Across, IMAGES, CHANNELS, OCTETS, BLOCK_CELLS, HAS_LONG_ROWS, and
// ITEMS_AT_ONCE for each of a loader's LOADER_THREADS.
#pragma once

#include "ptx.cuh"

constexpr int PHASES = Down::PHASES * Across::PHASES, PIXELS = Down::SIZE * Across::SIZE;
constexpr int IMAGE_CELLS = Down::PITCH * Across::PITCH;
constexpr int PLANE_CELLS = STRIPS * STRIP_CELLS + 4;  // two phases then start in different memory banks
constexpr int OCTET_CELLS = PHASES * PLANE_CELLS;

using ChunkCells = uint4[CHUNK_OCTETS][PHASES][PLANE_CELLS];

// Two octets of one pixel, which one thread loads. A block's items are the same in every chunk.
struct alignas(8) Item {
    static constexpr u32 ZEROS = ~0u;
    u32 source;  // from the chunk's first channel in the block's first image, or ZEROS
    u16 cell;    // in ChunkCells
    u16 image;   // from the block's first
};
constexpr int ITEMS = CHUNK_OCTETS / 2 * PHASES * STRIPS * STRIP_CELLS;

// In cells from a place's own.
template <class Axis>
DEVICE u32 farthest_tap(u32 phase) {
    return ((Axis::TAPS - 1) * Axis::DILATION - phase) / Axis::STRIDE;
}

// A warp's items are neighbours in a row of the image, and the next warp's lie below them.
DEVICE Item find_item(u32 index, u32 first_cell) {
    constexpr u32 RUN = 16;
    static_assert(STRIP_CELLS % RUN == 0);
    const auto take = [&](u32 count) {
        const u32 digit = index % count;
        index /= count;
        return digit;
    };
    const u32 across_phase = take(Across::PHASES), in_run = take(RUN), down_phase = take(Down::PHASES);
    const u32 in_strip = take(STRIP_CELLS / RUN) * RUN + in_run, strip = take(STRIPS), octet = 2 * index;

    const u32 cell = first_cell + strip * Across::PITCH + in_strip, image = cell / IMAGE_CELLS;
    const u32 row = cell % IMAGE_CELLS / Across::PITCH * Down::STRIDE + down_phase - Down::PADDING;
    const u32 column = cell % Across::PITCH * Across::STRIDE + across_phase - Across::PADDING;
    const u32 reach = farthest_tap<Down>(down_phase) * Across::PITCH + farthest_tap<Across>(across_phase);
    const bool is_reached = cell < first_cell + BLOCK_CELLS + reach;
    const bool is_pixel = image < IMAGES && row < Down::SIZE && column < Across::SIZE;

    const u32 own_image = image - first_cell / IMAGE_CELLS, phase = down_phase * Across::PHASES + across_phase;
    const u32 source = (own_image * CHANNELS + 8 * octet) * PIXELS + row * Across::SIZE + column;
    return {is_pixel && is_reached ? source : Item::ZEROS,
            u16(octet * OCTET_CELLS + phase * PLANE_CELLS + strip * STRIP_CELLS + in_strip), u16(own_image)};
}

// What a block has met of an image, and what it multiplies the image and its sums by.
struct ImageRange {
    u32 largest;  // the bits of a finite magnitude
    float scale, unit;

    // Down to a quarter, f16's subnormals are still 22 bits below the largest value.
    DEVICE bool suits_f16() const {
        return largest == 0 || (largest >= magnitude_bits(0.25f) && largest <= magnitude_bits(65504.0f));
    }
    DEVICE void note(const float (&values)[16]) {
        float own = 0;
        UNROLL for (const float value : values) own = fmaxf(own, fabsf(value));
        if (isinf(own)) {
            own = 0;
            UNROLL for (const float value : values) own = fmaxf(own, isinf(value) ? 0 : fabsf(value));
        }
        if (magnitude_bits(own) > largest) atomicMax(&largest, magnitude_bits(own));
    }
};

// A warp takes only 128 bytes of a channel, and memory is faster in longer runs. L1 helps only where rows are so short
// that warps share its sectors.
DEVICE float load_with_neighbours(const float* pixel) {
    float value;
    if (HAS_LONG_ROWS)
        asm volatile("ld.global.L1::no_allocate.L2::256B.f32 %0, [%1];" : "=f"(value) : "l"(pixel));
    else
        asm volatile("ld.global.L2::256B.f32 %0, [%1];" : "=f"(value) : "l"(pixel));
    return value;
}

DEVICE bool has_channel(const Item& item, int chunk, int channel) {
    const int octet = chunk * CHUNK_OCTETS + item.cell / OCTET_CELLS;
    return item.source != Item::ZEROS && (CHANNELS == 8 * OCTETS || 8 * octet + channel < CHANNELS);
}
DEVICE const float* first_channel(const Item& item, const float* images, int chunk) {
    const float* pixel = images + u64(chunk) * 8 * CHUNK_OCTETS * PIXELS + item.source;
    asm("" : "+l"(pixel));  // or the compiler works out each channel's address anew
    return pixel;
}

// By one loader. `wait_for_room` is called once, with the first loads under way.
template <class Wait>
DEVICE void load_cells(ChunkCells& cells, const Item* items, ImageRange* ranges, const float* images, int chunk,
                       int thread, Wait wait_for_room) {
    _Pragma("unroll 1") for (int first = 0; first < ITEMS; first += LOADER_THREADS * ITEMS_AT_ONCE) {
        const int own = first + thread;
        float values[ITEMS_AT_ONCE][16];
        UNROLL for (int i = 0; i < ITEMS_AT_ONCE; i++) {
            const Item item = own + LOADER_THREADS * i < ITEMS ? items[own + LOADER_THREADS * i] : Item{Item::ZEROS};
            const float* pixel = first_channel(item, images, chunk);
            UNROLL for (int c = 0; c < 16; c++) {
                values[i][c] = has_channel(item, chunk, c) ? load_with_neighbours(pixel + c * PIXELS) : 0;
            }
        }
        if (first == 0) wait_for_room();
        UNROLL for (int i = 0; i < ITEMS_AT_ONCE; i++) {
            if (own + LOADER_THREADS * i >= ITEMS) break;
            const Item item = items[own + LOADER_THREADS * i];
            const float scale = ranges[item.image].scale;
            const auto pair = [&](int p) { return pack(values[i][2 * p] * scale, values[i][2 * p + 1] * scale); };
            (&cells[0][0][0])[item.cell] = {pair(0), pair(1), pair(2), pair(3)};
            (&cells[1][0][0])[item.cell] = {pair(4), pair(5), pair(6), pair(7)};
            ranges[item.image].note(values[i]);
        }
    }
}
