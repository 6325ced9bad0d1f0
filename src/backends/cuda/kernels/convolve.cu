// Convolution as an implicit product. In a block, GROUPS warpgroups each multiply 64 filters with the same BLOCK_CELLS
// places, and LOADERS teams of threads take turns to fill a ring of STAGES with chunks of channels.
//
// The cells that the windows cover are loaded only once: each tap's operand is the same shared memory, from another
// start. The cells of the padding count as places too, and their sums are dropped. A block first rounds its images as
// they are, and starts again with scales if f16 held one of them badly.
//
// From the host, beyond those and convolution_cells.cuh: TAPS, FILTERS, FILTER_GROUPS of GROUP_FILTERS, and
// PRODUCT_CELLS for one instruction.
#include "convolution_cells.cuh"
#include "warpgroup.cuh"

constexpr int BLOCK_FILTERS = GROUPS * GROUP_FILTERS, FILTER_BLOCKS = ceil_div(FILTER_GROUPS, GROUPS);
constexpr int THREADS = 128 * GROUPS + LOADERS * LOADER_THREADS, CHUNKS = OCTETS / CHUNK_OCTETS;
constexpr int PARTS = BLOCK_CELLS / PRODUCT_CELLS, SUMS = PRODUCT_CELLS / 2;
static_assert(LOADERS <= STAGES, "a loader could mistake an earlier lap's phase for its own");

enum { MULTIPLIERS = 1, REGISTERS_TAKEN };  // named barriers

using ChunkFilters = uint4[CHUNK_OCTETS][TAPS][GROUP_FILTERS];
struct Stage {
    ChunkFilters filters[GROUPS];
    ChunkCells cells;
};
struct Shared {
    union {
        Stage stages[STAGES];
        float sums[BLOCK_FILTERS][BLOCK_CELLS + 8];  // the padding spreads rows over memory banks
    };
    Barrier filled[STAGES], emptied[STAGES];
    Item items[ITEMS];
    ImageRange ranges[BLOCK_IMAGES];
    u32 has_scales;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

// A step is a chunk, counted on through both passes.
DEVICE void fill_ring(const float* images, const ChunkFilters* filters, int first_group, int first_step) {
    const int loader = (32 * warp_id() - 128 * GROUPS) / LOADER_THREADS;
    const int thread = (threadIdx.x - 128 * GROUPS) % LOADER_THREADS;
    Shared& shared = shared_memory<Shared>();
    _Pragma("unroll 1") for (int chunk = loader; chunk < CHUNKS; chunk += LOADERS) {
        const int step = first_step + chunk, slot = step % STAGES;
        Stage& stage = shared.stages[slot];
        load_cells(stage.cells, shared.items, shared.ranges, images, chunk, thread, [&] {
            if (step >= STAGES) shared.emptied[slot].wait((step / STAGES - 1) % 2);
            if (thread != 0) return;
            shared.filled[slot].arrive_expecting(sizeof(stage.filters));
            UNROLL for (int group = 0; group < GROUPS; group++) {
                const u64 own = min(first_group + group, FILTER_GROUPS - 1);
                shared.filled[slot].bulk_copy<false>(stage.filters[group], filters[own * CHUNKS + chunk],
                                                     sizeof(ChunkFilters));
            }
        });
        fence_for_async_units();
        shared.filled[slot].arrive();
    }
}

DEVICE void multiply_chunk(float (&sums)[PARTS][SUMS], const ChunkFilters& filters, const ChunkCells& cells) {
    UNROLL for (int octet = 0; octet < CHUNK_OCTETS; octet += 2) {
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            const int down = tap / Across::TAPS * Down::DILATION, across = tap % Across::TAPS * Across::DILATION;
            const int phase = down % Down::STRIDE * Across::PHASES + across % Across::STRIDE;
            const int start =
                down / Down::STRIDE * (STRIPS > 1 ? STRIP_CELLS : Across::PITCH) + across / Across::STRIDE;
            const CoreMatrices weights = {shared_address(filters[octet][tap]), sizeof(filters[0]), 128};
            UNROLL for (int part = 0; part < PARTS; part++) {
                const uint4* first = &cells[octet][phase][start + part * PRODUCT_CELLS];
                multiply_shared<false>(sums[part], weights, {shared_address(first), sizeof(cells[0]), 128}, true);
            }
        }
    }
}

// Leaves the sums in shared memory, so that neighbouring lanes can write neighbouring places.
DEVICE void drain_ring(int group, int first_step) {
    Shared& shared = shared_memory<Shared>();
    const int lane = lane_id();
    float sums[PARTS][SUMS] = {};
    UNROLL for (auto& part : sums) pin(part);
    _Pragma("unroll 1") for (int step = first_step; step < first_step + CHUNKS; step++) {
        const int slot = step % STAGES;
        shared.filled[slot].wait(step / STAGES % 2);
        begin_products();
        multiply_chunk(sums, shared.stages[slot].filters[group], shared.stages[slot].cells);
        commit_products();
        wait_for_products<0>();
        if (lane == 0) shared.emptied[slot].arrive();
    }
    UNROLL for (auto& part : sums) pin(part);
    sync_named(MULTIPLIERS, 128 * GROUPS);  // the sums overwrite the ring
    UNROLL for (int i = 0; i < PARTS * SUMS / 2; i++) {
        const float* pair = &sums[2 * i / SUMS][2 * i % SUMS];
        float* place = &shared.sums[threadIdx.x / 32 * 16 + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2];
        *reinterpret_cast<float2*>(place) = {pair[0], pair[1]};
    }
}

// By the whole block. Says whether any image needs a scale.
DEVICE bool choose_scales() {
    Shared& shared = shared_memory<Shared>();
    for (int image = threadIdx.x; image < BLOCK_IMAGES; image += THREADS) {
        ImageRange& range = shared.ranges[image];
        if (range.suits_f16()) continue;
        const RangeScale chosen(range.largest);
        range.scale = chosen.scale, range.unit = chosen.inverse, shared.has_scales = 1;
    }
    fence_for_async_units();
    __syncthreads();
    return shared.has_scales;
}

constexpr int PLACES = Down::PLACES * Across::PLACES;

// Places are counted on from image to image.
DEVICE u32 places_before(u32 cell) {
    const u32 row = cell % IMAGE_CELLS / Across::PITCH, column = min(cell % Across::PITCH, u32(Across::PLACES));
    return min(cell / IMAGE_CELLS * PLACES + min(row * Across::PLACES + column, u32(PLACES)), u32(IMAGES * PLACES));
}

// A warp writes whole sectors where the size of a result allows it.
DEVICE void write_sums(int first_filter, u32 first_cell, float* y) {
    constexpr int WARPS = THREADS / 32;
    const Shared& shared = shared_memory<Shared>();
    const u32 begin = places_before(first_cell), end = places_before(first_cell + BLOCK_CELLS);
    for (u32 number = begin / 8 * 8 + lane_id(); number < end; number += 32) {
        if (number < begin) continue;
        const u32 image = number / PLACES, row = number % PLACES / Across::PLACES, column = number % Across::PLACES;
        const u32 own = image * IMAGE_CELLS + row * Across::PITCH + column - first_cell;
        const float unit = shared.ranges[image - first_cell / IMAGE_CELLS].unit;
        float* place = y + (u64(image) * FILTERS + first_filter) * PLACES + number % PLACES;
        UNROLL for (int i = 0; i < ceil_div(BLOCK_FILTERS, WARPS); i++) {
            const int filter = i * WARPS + threadIdx.x / 32;
            if (filter < min(BLOCK_FILTERS, FILTERS - first_filter))
                place[u64(filter) * PLACES] = shared.sums[filter][own] * unit;
        }
    }
}

// Threads have 128 registers, and the loaders lend some for the sums. A warpgroup must meet between two such changes.
DEVICE void run_pass(const float* images, const ChunkFilters* filters, int first_group, int first_step) {
    if (const int group = warp_id() / 4; group < GROUPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 144;");
        arrive_named(REGISTERS_TAKEN, THREADS);
        drain_ring(group, first_step);
        asm volatile("setmaxnreg.dec.sync.aligned.u32 128;");
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 112;");
        fill_ring(images, filters, first_group, first_step);
        sync_named(REGISTERS_TAKEN, THREADS);  // or the loaders could take them back first
        asm volatile("setmaxnreg.inc.sync.aligned.u32 128;");
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(512, 1) convolve(const float* x, const ChunkFilters* filters, float* y) {
    Shared& shared = shared_memory<Shared>();
    const int first_group = blockIdx.x % FILTER_BLOCKS * GROUPS;
    const u32 first_cell = blockIdx.x / FILTER_BLOCKS * BLOCK_CELLS;
    const float* images = x + u64(first_cell / IMAGE_CELLS) * CHANNELS * PIXELS;

    for (int i = threadIdx.x; i < ITEMS; i += THREADS) shared.items[i] = find_item(i, first_cell);
    for (int image = threadIdx.x; image < BLOCK_IMAGES; image += THREADS) shared.ranges[image] = {0, 1, 1};
    if (threadIdx.x == 0) shared.has_scales = 0;
    if (threadIdx.x < STAGES) {
        shared.filled[threadIdx.x].init(LOADER_THREADS + 1);
        shared.emptied[threadIdx.x].init(4 * GROUPS);
        fence_for_async_units();
    }
    __syncthreads();
    wait_for_inputs();
    let_next_kernel_start();

    _Pragma("unroll 1") for (int pass = 0;; pass++) {
        run_pass(images, filters, first_group, pass * CHUNKS);
        if (pass == 1 || !choose_scales()) break;
    }
    write_sums(first_group * GROUP_FILTERS, first_cell, y);
}
