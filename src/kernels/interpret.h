// Runs the kernel language on the CPU, and finds the faults that a GPU would hide.
#pragma once

#include <cstddef>
#include <span>

#include "base/result.h"
#include "kernels/program.h"

namespace skiff::kl {

// Stops at the first access out of bounds or misaligned, read of undefined workgroup memory, race within or between
// workgroups, barrier or subgroup call that only some reach, integer division by zero or overlong shift.
Status interpret(const Program& program, std::array<uint32_t, 3> workgroups,
                 std::span<const std::span<std::byte>> buffers);

}  // namespace skiff::kl
