// The WebGPU back end's one adapter: that which the script has found.
#include "backends/webgpu/script/script_gpu.h"
#include "browser/platform/script.h"

namespace skiff::webgpu {

const Result<std::vector<Adapter>>& adapters() {
    static const auto found = []() -> Result<std::vector<Adapter>> {
        SKIFF_ASSIGN(const Adapter adapter, describe_script_adapter(script::call_gpu));
        return std::vector{adapter};
    }();
    return found;
}

Result<std::unique_ptr<Gpu>> open_adapter(int index) {
    SKIFF_TRY(adapters());
    return open_script_gpu(script::call_gpu, (*adapters())[index]);
}

}  // namespace skiff::webgpu
