// Plans, which replay as CUDA graphs, and the streams that run them.
#pragma once

#include <functional>

#include "backends/cuda/gpu.h"

namespace skiff::cuda {

using LaunchesOf = std::function<Result<std::vector<Launch>>(const Step&)>;

Result<std::unique_ptr<Plan>> make_plan(Gpu& gpu, Schedule schedule, const LaunchesOf& launches_of);
Result<std::unique_ptr<Stream>> make_stream(const Gpu& gpu);
Handle handle_of(Stream& stream);  // one that make_stream() gave

}  // namespace skiff::cuda
