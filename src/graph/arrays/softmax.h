// Softmax, and what is built on it.
#pragma once

#include "graph/arrays/array.h"

namespace skiff::arrays {

// Where all are -infinity, it gives zeros.
Array softmax(const Array& x, int axis);
Array log_softmax(const Array& x, int axis);

// For each row of logits[.., classes] -> [..], against as many probabilities, or against the number of its class.
Array cross_entropy(const Array& logits, const Array& probabilities);
Array cross_entropy_of_classes(const Array& logits, const Array& classes);

Array expand(const op::DenseAttention& attention, std::span<const Array> inputs);

}  // namespace skiff::arrays
