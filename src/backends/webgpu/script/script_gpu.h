// A Gpu that passes each call to gpu.js in a browser.
#pragma once

#include <functional>

#include "backends/webgpu/gpu.h"

namespace skiff::webgpu {

// Runs Gpu.call() of gpu.js and gives its answer. The bytes that go with the request are `input`, or else land in
// `output`.
using ScriptCall = std::function<std::string(const std::string& request, std::span<const std::byte> input,
                                             std::span<std::byte> output)>;

// Of the adapter that the script holds.
Result<Adapter> describe_script_adapter(const ScriptCall& call);
Result<std::unique_ptr<Gpu>> open_script_gpu(ScriptCall call, Adapter adapter);

}  // namespace skiff::webgpu
