// Reads memory as fast as the GPU can, to measure the limit that generation runs against.
extern "C" __global__ void __launch_bounds__(512) read_memory(uint4* data) {
    unsigned seen = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint4 v = data[(blockIdx.x * 4ull + i) * 512 + threadIdx.x];
        seen |= v.x ^ v.y ^ v.z ^ v.w;
    }
    // The words are all equal, so this never happens; but the compiler cannot know, and must keep the loads.
    if (seen) data->x = 0;
}
