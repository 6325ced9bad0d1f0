#include "backends/cuda/nvidia_gpu.h"

#include <algorithm>
#include <charconv>

#include "base/strings.h"

namespace skiff::cuda {
namespace {

// SKIFF_CUDA_ARCH=86 runs the kernels of an older generation, with its shared memory, to test them on a newer GPU.
Status apply_forced_architecture(Target& target) {
    const auto forced = environment("SKIFF_CUDA_ARCH");
    if (!forced) return {};
    const auto parsed = std::from_chars(forced->data(), forced->data() + forced->size(), target.features);
    const bool usable = target.features <= target.architecture || target.architecture >= 90;
    if (parsed.ptr != forced->data() + forced->size() || target.features < 60 || !usable)
        return fail("SKIFF_CUDA_ARCH is '{}': give a number such as 80, whose instructions sm_{} has", *forced,
                    target.architecture);
    const int64_t kibibytes = target.features == 80                                     ? 163
                              : target.features / 10 == 9 || target.features / 10 == 10 ? 227
                                                                                        : 99;
    target.shared_bytes = std::min(target.shared_bytes, kibibytes << 10);
    return {};
}

}  // namespace

Result<std::unique_ptr<NvidiaGpu>> NvidiaGpu::open(int index, const DeviceOptions& options) {
    SKIFF_TRY(load_driver());
    int version = 0;
    SKIFF_TRY(driver().check(driver().version(&version), "asking for its version"));
    SKIFF_TRY(load_compiler(version / 1000));

    std::unique_ptr<NvidiaGpu> gpu(new NvidiaGpu(index));
    SKIFF_TRY(gpu->read_name());
    const int architecture = 10 * gpu->attribute(Attribute::major_version) + gpu->attribute(Attribute::minor_version);
    gpu->target_ = {architecture,
                    architecture,
                    gpu->attribute(Attribute::multiprocessors),
                    gpu->attribute(Attribute::shared_bytes_per_block),
                    options.reference_attention,
                    options.reference_kernels,
                    options.deterministic};
    SKIFF_TRY(apply_forced_architecture(gpu->target_));
    SKIFF_TRY(gpu->open_context());
    return gpu;
}

}  // namespace skiff::cuda
