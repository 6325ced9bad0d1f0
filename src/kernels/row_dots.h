// The products of a few rows in workgroup memory with one row that each invocation holds: the shape of Intel's DPAS.
// Only a device with GpuTraits::row_dot_lanes has them, in subgroups of that size. The whole subgroup must reach a
// call together, and with the same position.
#pragma once

#include "kernels/language.h"

namespace skiff::kl {

// sums[r] += the dot product of `own` and the row that starts at position + r * stride. A row is 32 signed bytes for
// sums of I32, and 16 packed f16 for sums of F32.
template <class S>
void add_row_dots(const Array<S>& sums, const Shared<U32>& rows, U32 position, int stride, std::span<const U32> own) {
    static_assert(S::type == Type::i32 || S::type == Type::f32);
    SKIFF_ASSERT(own.size() == row_dot_words &&
                 Recording::current().program().memories[sums.memory()].size == row_dot_rows);
    const Array<U32> held(row_dot_words, 0);
    for (int i = 0; i < row_dot_words; i++) held[i] = own[i];
    Recording::current().append(
        {Opcode::row_dots, -1, {position.id(), U32(stride).id()}, {sums.memory(), rows.memory(), held.memory()}});
}

}  // namespace skiff::kl
