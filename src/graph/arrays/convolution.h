// Convolutions over any number of axes, and the windows that they are made of.
#pragma once

#include "graph/arrays/array.h"

namespace skiff::arrays {

using Window = std::vector<op::Convolution::Axis>;

// x[B, C, sizes..] -> [B, places.., C, taps..], with zeros where a window reaches into the padding.
Array unfold(const Array& x, const Window& window);
// Its adjoint.
Array fold(const Array& patches, const Window& window);

// x[B, C, sizes..], weight[O, C / groups, taps..] -> [B, O, places..].
Array convolve(const Array& x, const Array& weight, const Window& window, int64_t groups);
// Its adjoint: x[B, O, places..] and that weight -> [B, C, sizes..].
Array convolve_transposed(const Array& x, const Array& weight, const Window& window, int64_t groups);

// The op as a product with all its windows.
Array expand(const op::Convolution& convolution, const Array& x, const Array& weight);

}  // namespace skiff::arrays
