#pragma once

#include "backends/cuda/gpu.h"

namespace skiff::cuda {

Address address_of(BufferRef memory);  // 0 for a null one

Result<std::unique_ptr<Buffer>> allocate_buffer(const Gpu& gpu, int64_t bytes);
// For the many tensors of a model, which separate allocations would each round up to 2 MiB. It is usable on `stream`
// at once, and elsewhere when that has finished.
Result<std::unique_ptr<Buffer>> allocate_pooled_buffer(const Gpu& gpu, int64_t bytes, Handle stream);
Result<std::unique_ptr<Buffer>> reserve_buffer(const Gpu& gpu, int64_t bytes);
Result<std::unique_ptr<HostBuffer>> allocate_pinned(const Gpu& gpu, int64_t bytes);

}  // namespace skiff::cuda
