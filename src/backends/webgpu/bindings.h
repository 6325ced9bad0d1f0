// Fits a launch's operands into WebGPU's rules for bindings:
//
// - A kernel has few of them, each of a limited size and at a multiple of 256 bytes.
// - If it writes anywhere in a buffer, all its bindings of that buffer are writable, and those may not overlap.
#pragma once

#include "backends/webgpu/memory.h"

namespace skiff::webgpu {

struct Operand {
    const PiecedBuffer* buffer;
    int64_t offset, bytes;
    bool is_written;
};

struct Assignment {
    WgslLayout layout;
    std::vector<Range> ranges;      // for each binding but that of the offsets, which is the last
    std::vector<uint32_t> offsets;  // its contents, if there is one
};

Result<Assignment> assign_bindings(std::span<const Operand> operands, const Heap& heap);

}  // namespace skiff::webgpu
