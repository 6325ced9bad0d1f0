// Compiles CUDA source with NVRTC, which needs no GPU, and keeps the results on disk.
#pragma once

#include <span>
#include <string>

#include "backends/cuda/runtime_compiler.h"
#include "backends/cuda/target.h"

namespace skiff::cuda {

// The folder kernels/. Any source may include these by name.
std::span<const KernelFile> kernel_files();

// Opens NVRTC on the first call, preferring one whose code a driver of that CUDA major version can run.
Status load_compiler(int driver_major_version);

// A cubin. Safe to call from several threads.
Result<std::string> compile_source(const std::string& source, const Target& target);

// The cubin that compile_source() last made of the same input, if it is still there and whole.
std::optional<std::string> find_compiled(const std::string& source, const Target& target);

}  // namespace skiff::cuda
