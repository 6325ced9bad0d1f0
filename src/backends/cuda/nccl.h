// Sums among NVIDIA GPUs, through NCCL where it is installed.
#pragma once

#include "device/collective.h"

namespace skiff::cuda {

// Opens the library on the first call, and gives the same answer ever after.
Status load_nccl();

// Once that has succeeded. GPUs are given by the driver's numbers.
Result<std::unique_ptr<Collective>> join_with_nccl(std::span<const int> gpus);

}  // namespace skiff::cuda
