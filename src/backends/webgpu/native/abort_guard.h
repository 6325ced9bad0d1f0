#pragma once

#include <functional>

namespace skiff::webgpu {

// wgpu-native has no way to return an error from submitting or waiting: if the device is lost there, it prints why and
// calls abort(). This makes the call, and gives false if it ended that way. Nothing that the call owned is freed, and
// its device must not be used again. Any other abort still ends the process.
bool survives(const std::function<void()>& call);

}  // namespace skiff::webgpu
