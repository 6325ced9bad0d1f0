// What a Device also implements if the matrices of its expert weights can be replaced between launches.
#pragma once

#include "device/device.h"

namespace skiff {

// A place in a stack of matrices, [count, rows, columns], or of their biases, [count, rows].
struct MatrixRef {
    BufferRef stack;
    TensorType type;
    int64_t index = 0;
};

class MatrixCopier {
public:
    virtual ~MatrixCopier() = default;

    // The stacks differ at most in their counts, and in that `from` may be plain. It is work on the stream. This one
    // is for devices on which both are always plain.
    virtual Status copy_matrices(Stream& stream, const MatrixRef& to, const MatrixRef& from, int64_t count) {
        SKIFF_ASSERT(to.type.layout == Layout::plain && from.type.layout == Layout::plain);
        const int64_t bytes = stored_bytes(to.type.format, to.type.inner_elements());
        return stream.copy(to.stack + to.index * bytes, from.stack + from.index * bytes, count * bytes);
    }
};

}  // namespace skiff
