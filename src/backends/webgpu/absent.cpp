// Stands in for native/ in a build without wgpu-native's headers.
#include "backends/webgpu/gpu.h"

namespace skiff::webgpu {

const Result<std::vector<Adapter>>& adapters() {
    static const Result<std::vector<Adapter>> none = fail("built without wgpu-native: run ./dev build --all");
    return none;
}

Result<std::unique_ptr<Gpu>> open_adapter(int /*index*/) { return adapters().error(); }

}  // namespace skiff::webgpu
