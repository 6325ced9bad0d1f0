// Prints the kernel language as CUDA C++ that needs no headers.
#pragma once

#include <string>

#include "formats/format.h"

namespace skiff {

namespace kl {
struct Program;
}

struct PrintedKernel {
    std::string source;  // one `extern "C"` kernel whose parameters are the program's buffers, as pointers
    std::string entry;
    int workgroup_size;  // along x; workgroup memory is static
};

// The program is for subgroups of 32. Compile without --use_fast_math, which spoils sin and cos.
PrintedKernel print_cuda(const kl::Program& program);

// A block format's accessor as device functions, for hand-written kernels. Terms that the format lacks give 1, and a
// missing block_minimum 0. Each call's text is self-contained, so several may go into different namespaces.
//
//   unsigned block_codes(const unsigned char* block, unsigned quad); with a grid, grid_index(...) and grid_signs(...)
//   float block_scale(const unsigned char* block), block_minimum(...)
//   int group_scale(const unsigned char* block, unsigned group), group_minimum(...)
std::string print_cuda_accessor(Format format);

}  // namespace skiff
