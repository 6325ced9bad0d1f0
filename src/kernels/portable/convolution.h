// What the kernels for convolutions share.
#pragma once

#include "kernels/portable/kernels.h"

namespace skiff::portable {

inline int64_t filter_count(const Job& job) { return job.input(op::Convolution::weight).size(0); }
inline int64_t place_count(const Job& job) { return job.output().width() / filter_count(job); }

// The window at one place of the result.
class Window {
public:
    Window(const op::Convolution& op, U32 place);

    // Where a column of a filter meets the image, counted through the channels of its group.
    struct Element {
        U32 position;
        Bool is_inside;  // and not in the padding
    };
    Element at(U32 column) const;

private:
    const op::Convolution& op_;
    std::vector<U32> corner_;  // wraps around in the padding
};

// For f16 filters, which meet the image in f16 too.
bool convolves_staged(const op::Convolution& op, const Job& job);
int64_t staged_convolution_bytes(const op::Convolution& op, const Job& job);
Launches convolve_staged(const op::Convolution& op, const Job& job);

}  // namespace skiff::portable
