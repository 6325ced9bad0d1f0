#pragma once

#include "gguf/hf/family.h"

namespace skiff::hf {

// Removes all that lies under the place's root. Gives the first head's tensors, named as those of layer `layer`, or
// none if there is no head. `prefix` is the family's.
RawTensors take_head(RawTensors& tensors, const HeadPlace& place, std::string_view prefix, uint32_t layer);

// Leaves the projection of such a head as one tensor.
Status join_projection(RawTensors& head, const HeadPlace& place, uint32_t layer);

// Counts the head as one more block.
void describe_head(const HeadPlace& place, Description& model);

}  // namespace skiff::hf
