// ROCm's libraries, opened at run time and given the shape of CUDA's.
#pragma once

#include "backends/cuda/driver.h"
#include "backends/cuda/runtime_compiler.h"

namespace skiff::hip {

// Each opens its library on the first call, and gives the same answer ever after.
const Result<cuda::Driver>& runtime();
const Result<cuda::RuntimeCompiler>& compiler();

struct Properties {
    std::string architecture;  // with its modes, as in gfx90a:sramecc+:xnack-
    int wave_size, compute_units;
    int64_t workgroup_memory_bytes;
};

// These need the runtime.
Result<Properties> properties_of(int index);
int runtime_version();  // 60342134 for 6.3.42134

}  // namespace skiff::hip
