#include "kernels/portable/launch.h"

namespace skiff {

PortableKernel build_read_test(int64_t bytes, const GpuTraits& gpu) {
    using namespace portable;
    constexpr int group_size = 256, loads = 8, group_words = group_size * loads * 4;
    const Node none;
    const Bounds bounds;
    const Job job = {none, bounds, gpu};
    Launch launch(job, "read_test", group_size);
    const Input<U32> data = launch.input<U32>(0);
    const Output<F32> output = launch.output();
    const int64_t workgroups = bytes / (4 * group_words);
    const Index first = Index(min(workgroup_index(), workgroups - 1)) * group_words + invocation() * 4;
    U32 differences = 0;
    for (int i = 0; i < loads; i++) {
        const Four<U32> words = data.load4(first + i * group_size * 4);
        differences = differences | (words[0] ^ words[1]) | (words[2] ^ words[3]);
    }
    when(differences != 0, [&] { output[0] = 1; });
    return {0, {launch.finish(workgroups)}};
}

}  // namespace skiff
