// Convolution as an implicit product. A block, one warpgroup, multiplies 64 filters with BLOCK_CELLS places.
//
// It copies the cells that their windows cover only once: each tap's operand is the same shared memory, from another
// start. The cells of the padding count as places too, and their sums are dropped.
//
// From the host, beyond convolution_cells.cuh: BLOCK_CELLS, CHUNK_OCTETS and STAGES. A block takes STRIPS runs of
// STRIP_CELLS from each plane: one, or one for each row of the windows where those lie far apart.
#include "convolution_cells.cuh"
#include "warpgroup.cuh"

constexpr int WARPS = 4, CHUNKS = OCTETS / CHUNK_OCTETS;
constexpr int SUMS = BLOCK_CELLS / 2, PIECES = BLOCK_CELLS / 32;

struct Stage {
    uint4 filters[CHUNK_OCTETS][TAPS][BLOCK_FILTERS];
    uint4 cells[CHUNK_OCTETS][PHASES][STRIPS * STRIP_CELLS];
};
struct Shared {
    Stage stages[STAGES];
    float turned[WARPS][16][32 + 8];  // the padding spreads rows over memory banks
    Barrier filled[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's size is out of date");

DEVICE void multiply_chunk(float (&sums)[SUMS], const Stage& stage) {
    UNROLL for (int octet = 0; octet < CHUNK_OCTETS; octet += 2) {
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            const int down = tap / Across::TAPS * Down::DILATION, across = tap % Across::TAPS * Across::DILATION;
            const int phase = down % Down::STRIDE * Across::PHASES + across % Across::STRIDE;
            const int start =
                down / Down::STRIDE * (STRIPS > 1 ? STRIP_CELLS : Across::PITCH) + across / Across::STRIDE;
            multiply_shared<false>(sums, {shared_address(stage.filters[octet][tap]), sizeof(stage.filters[0]), 128},
                                   {shared_address(&stage.cells[octet][phase][start]), sizeof(stage.cells[0]), 128},
                                   true);
        }
    }
}

// Through shared memory, so that neighbouring lanes write neighbouring places.
DEVICE void write_sums(const float (&sums)[SUMS], const float (&units)[PIECES], int first_filter, u32 first_cell,
                       float* y) {
    constexpr int PLACES = Down::PLACES * Across::PLACES;
    const int lane = lane_id(), own_filter = first_filter + 16 * warp_id();
    auto& turned = shared_memory<Shared>().turned[warp_id()];
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
        UNROLL for (int i = 0; i < 8; i++) {
            *reinterpret_cast<float2*>(&turned[lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2]) = {
                sums[16 * piece + 2 * i], sums[16 * piece + 2 * i + 1]};
        }
        __syncwarp();
        const u32 cell = first_cell + 32 * piece + lane;
        const u32 image = cell / IMAGE_CELLS, row = cell % IMAGE_CELLS / Across::PITCH, column = cell % Across::PITCH;
        if (image < IMAGES && row < Down::PLACES && column < Across::PLACES) {
            float* place = y + (u64(image) * FILTERS + own_filter) * PLACES + (row * Across::PLACES + column);
            UNROLL for (int i = 0; i < 16; i++) {
                if (FILTERS % BLOCK_FILTERS == 0 || own_filter + i < FILTERS)
                    place[u64(i) * PLACES] = turned[i][lane] * units[piece];
            }
        }
        __syncwarp();
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    convolve(const uint4* images, const uint4* filters, const float* image_units, float* y) {
    Shared& shared = shared_memory<Shared>();
    const int filter_block = blockIdx.x % FILTER_BLOCKS, warp = warp_id();
    const u32 first_cell = blockIdx.x / FILTER_BLOCKS * BLOCK_CELLS;
    const auto fetch = [&](int chunk) {
        Stage& stage = shared.stages[chunk % STAGES];
        Barrier::Run runs[1 + CHUNK_OCTETS * PHASES * STRIPS];
        runs[0] = {stage.filters, filters + u64(filter_block * CHUNKS + chunk) * (CHUNK_OCTETS * TAPS * BLOCK_FILTERS),
                   sizeof(stage.filters)};
        UNROLL for (int i = 0; i < CHUNK_OCTETS * PHASES * STRIPS; i++) {
            const uint4* plane = images + u64(chunk * CHUNK_OCTETS * PHASES + i / STRIPS) * PLANE_CELLS;
            runs[1 + i] = {&stage.cells[0][0][0] + i * STRIP_CELLS, plane + first_cell + i % STRIPS * Across::PITCH,
                           STRIP_CELLS * sizeof(uint4)};
        }
        shared.filled[chunk % STAGES].warp_copy<false>(runs);
        __syncwarp();
    };

    if (warp == 0) Barrier::init_for_copies(shared.filled);
    __syncthreads();
    wait_for_inputs();
    let_next_kernel_start();
    if (warp == 0)
        for (int chunk = 0; chunk < STAGES && chunk < CHUNKS; chunk++) fetch(chunk);
    float units[PIECES];
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
        units[piece] = __ldcg(image_units + min((first_cell + 32 * piece + lane_id()) / IMAGE_CELLS, IMAGES - 1u));
    }

    float sums[SUMS] = {};
    pin(sums);
    _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; chunk++) {
        shared.filled[chunk % STAGES].wait(chunk / STAGES % 2);
        begin_products();
        multiply_chunk(sums, shared.stages[chunk % STAGES]);
        commit_products();
        // The stage before is refilled while this one's products run.
        wait_for_products<1>();
        if (chunk == 0 || chunk - 1 + STAGES >= CHUNKS) continue;
        __syncthreads();
        if (warp == 0) fetch(chunk - 1 + STAGES);
    }
    wait_for_products<0>();
    pin(sums);
    write_sums(sums, units, filter_block * BLOCK_FILTERS, first_cell, y);
}
