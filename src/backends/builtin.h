#pragma once

namespace skiff {

// Registers every back end that was built. Programs call it once, before they open a device.
void register_builtin_backends();

}  // namespace skiff
