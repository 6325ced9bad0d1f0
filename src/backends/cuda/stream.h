// Plans, which replay as CUDA graphs, and the streams that run them.
#pragma once

#include "backends/cuda/gpu.h"

namespace skiff::cuda {

Result<std::unique_ptr<Plan>> make_plan(Gpu& gpu, Schedule schedule);
Result<std::unique_ptr<Stream>> make_stream(const Gpu& gpu);

}  // namespace skiff::cuda
