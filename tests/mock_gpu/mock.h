// One library that stands in for NVIDIA's driver and NVRTC, and for AMD's runtime and hipRTC. Memory is the host's.
// HIP kernels are linked for the GPU by Clang, and then run on the CPU through wave.h. CUDA kernels do nothing.
//
//   MOCK_GPU_TRACE=FILE           gets a line for each call, and at the end the number of objects left alive
//   MOCK_GPU_FAIL="CALL CODE"     makes a call fail
//   MOCK_GPU_ARCH=gfx90a          the AMD GPU
//   MOCK_GPU_CLANG=clang++-22     the compiler
//   MOCK_GPU_WAVE=PATH            of wave.h
//   MOCK_GPU_FOLDER=FOLDER        for the compiler's files
#pragma once

#include <cstdlib>
#include <string>

namespace mock {

inline std::string setting(const char* name) {
    const char* value = std::getenv(name);
    return value ? value : "";
}

// What a compiled HIP kernel's library exports. Its "code object" is that library's path.
using RunGrid = void(void* kernel, void** parameters, const unsigned* grid, unsigned workgroup_size);

}  // namespace mock
