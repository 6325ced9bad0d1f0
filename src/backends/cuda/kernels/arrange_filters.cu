// Copies a convolution's filters into the order that convolve.cu reads: [64 filters][octet][tap][filter], in units of
// eight channels. A thread takes one such octet of one filter, with all its taps.
//
// From the host: THREADS, TAPS, CHANNELS, FILTERS, OCTETS, and FILTER_GROUPS of GROUP_FILTERS.
#include "ptx.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) arrange_filters(const u16* weights, uint4* filters) {
    let_next_kernel_start();
    wait_for_inputs();
    const int item = blockIdx.x * THREADS + threadIdx.x, octet = item / GROUP_FILTERS % OCTETS;
    if (item >= FILTER_GROUPS * OCTETS * GROUP_FILTERS) return;
    const int filter = min(item / (OCTETS * GROUP_FILTERS) * GROUP_FILTERS + item % GROUP_FILTERS, FILTERS - 1);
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
        filters[(u64(item / GROUP_FILTERS) * TAPS + tap) * GROUP_FILTERS + item % GROUP_FILTERS] = {pair(0), pair(1),
                                                                                                    pair(2), pair(3)};
    }
}
