// Makes the copies that convolve.cu reads. It is launched twice, so that most images are read only once.
//
// The first launch rounds images as they are, notes their largest values, and copies the filters. The second, with
// RESCALES, does again those that f16 held badly, and gives each image the unit to multiply its sums by.
//
// From the host, beyond convolution_cells.cuh: THREADS, RESCALES, IMAGE_BLOCKS, and MAXIMA for each image.
#include "convolution_cells.cuh"

DEVICE u32 block_maximum(u32 own) {
    __shared__ u32 of_warps[THREADS / 32];
    own = __reduce_max_sync(ALL_LANES, own);
    if (lane_id() == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    return __reduce_max_sync(ALL_LANES, of_warps[lane_id() % (THREADS / 32)]);
}

// A warp takes only 128 bytes of a channel, and memory is faster in longer runs.
DEVICE float load_with_neighbours(const float* pixel) {
    float value;
    asm volatile("ld.global.L1::evict_first.L2::256B.f32 %0, [%1];" : "=f"(value) : "l"(pixel));
    return value;
}

// Gives the largest finite magnitude that this thread met. After the last image comes one of zeros, as its padding.
DEVICE u32 stage_image(const float* x, uint4* images, int image, int block, float scale) {
    constexpr int PIXELS = Down::SIZE * Across::SIZE, ITEMS = IMAGE_CELLS * PHASES;
    constexpr u32 INFINITY_BITS = 0x7f800000;
    u32 largest = 0;
    for (u32 item = block * THREADS + threadIdx.x; item < OCTETS / 2 * ITEMS; item += IMAGE_BLOCKS * THREADS) {
        constexpr u32 WIDTH = Across::PITCH * Across::PHASES;
        const u32 first_octet = item / ITEMS * 2, down = item % ITEMS / WIDTH, across = item % WIDTH;
        const u32 row = down / Down::PHASES * Down::STRIDE + down % Down::PHASES - Down::PADDING;
        const u32 column = across / Across::PHASES * Across::STRIDE + across % Across::PHASES - Across::PADDING;
        const u32 cell = image * IMAGE_CELLS + down / Down::PHASES * Across::PITCH + across / Across::PHASES;
        const u32 phase = down % Down::PHASES * Across::PHASES + across % Across::PHASES;
        if (cell >= PLANE_CELLS) continue;

        const bool is_real = image < IMAGES && row < Down::SIZE && column < Across::SIZE;
        const float* pixel = x + (u64(image) * CHANNELS + 8 * first_octet) * PIXELS + (row * Across::SIZE + column);
        float values[16];
        UNROLL for (int i = 0; i < 16; i++) {
            const bool has_channel = CHANNELS == 8 * OCTETS || 8 * first_octet + i < CHANNELS;
            values[i] = is_real && has_channel ? load_with_neighbours(pixel + u64(i) * PIXELS) : 0;
        }
        Pair pairs[8];
        UNROLL for (int i = 0; i < 8; i++) pairs[i] = pack(values[2 * i] * scale, values[2 * i + 1] * scale);
        UNROLL for (const float value : values) {
            if (magnitude_bits(value) < INFINITY_BITS) largest = max(largest, magnitude_bits(value));
        }
        UNROLL for (int i = 0; i < 2; i++) {
            images[(u64(first_octet + i) * PHASES + phase) * PLANE_CELLS + cell] = {pairs[4 * i], pairs[4 * i + 1],
                                                                                    pairs[4 * i + 2], pairs[4 * i + 3]};
        }
    }
    return largest;
}

// A thread for each octet of each filter, with all its taps.
DEVICE void stage_filters(const u16* weights, uint4* filters, int block) {
    const int item = block * THREADS + threadIdx.x, octet = item / BLOCK_FILTERS % OCTETS;
    if (item >= FILTER_BLOCKS * OCTETS * BLOCK_FILTERS) return;
    const int filter = min(item / (OCTETS * BLOCK_FILTERS) * BLOCK_FILTERS + item % BLOCK_FILTERS, FILTERS - 1);
    const u16* first = weights + (u64(filter) * CHANNELS + 8 * octet) * TAPS;

    u32 halves[8 * TAPS];  // [channel][tap]
    if (CHANNELS % 8 == 0) {
        UNROLL for (int i = 0; i < TAPS; i++) {
            const uint4 v = 8 * octet < CHANNELS ? __ldcg(reinterpret_cast<const uint4*>(first) + i) : uint4{};
            const u32 words[4] = {v.x, v.y, v.z, v.w};
            UNROLL for (int j = 0; j < 8; j++) halves[8 * i + j] = u16(words[j / 2] >> j % 2 * 16);
        }
    } else {
        UNROLL for (int i = 0; i < 8 * TAPS; i++) halves[i] = 8 * octet + i / TAPS < CHANNELS ? __ldcg(first + i) : 0;
    }
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
        const auto pair = [&](int i) { return halves[2 * i * TAPS + tap] | halves[(2 * i + 1) * TAPS + tap] << 16; };
        filters[(u64(item / BLOCK_FILTERS) * TAPS + tap) * BLOCK_FILTERS + item % BLOCK_FILTERS] = {pair(0), pair(1),
                                                                                                    pair(2), pair(3)};
    }
}

// Down to a quarter, f16's subnormals are still 22 bits below the largest value.
DEVICE bool suits_f16(u32 largest) {
    return largest == 0 || (largest >= magnitude_bits(0.25f) && largest <= magnitude_bits(65504.0f));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    stage_convolution(const float* x, const u16* weights, uint4* images, uint4* filters, u32* maxima, float* units) {
    const int image = blockIdx.x / IMAGE_BLOCKS, block = blockIdx.x % IMAGE_BLOCKS;
    let_next_kernel_start();
    wait_for_inputs();
    if (RESCALES) {
        u32 largest = 0;
        for (int i = threadIdx.x; i < MAXIMA; i += THREADS) largest = max(largest, __ldcg(maxima + image * MAXIMA + i));
        largest = block_maximum(largest);
        if (block == 0 && threadIdx.x == 0) units[image] = suits_f16(largest) ? 1 : RangeScale(largest).inverse;
        if (!suits_f16(largest)) stage_image(x, images, image, block, RangeScale(largest).scale);
    } else if (image <= IMAGES) {
        const u32 largest = block_maximum(stage_image(x, images, image, block, 1));
        if (threadIdx.x == 0 && image < IMAGES) maxima[blockIdx.x] = largest;
    } else {
        stage_filters(weights, filters, blockIdx.x - (IMAGES + 1) * IMAGE_BLOCKS);
    }
}
