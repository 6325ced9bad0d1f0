// Encoders for weights, which search for the least error. Caches use the quick ones in formats/ instead.
#pragma once

#include <cstddef>
#include <span>

#include "formats/format.h"

namespace skiff::quantize {

bool has_encoder(Format format);

// `values` are finite, in rows of `columns`, which is a whole number of blocks. `importance` is empty, or has for each
// column the mean square of the input that it meets. A row's bytes depend on no other row, and not on the processor.
void encode_rows(Format format, std::span<const float> values, int64_t columns, std::span<const float> importance,
                 std::byte* stored);

}  // namespace skiff::quantize
