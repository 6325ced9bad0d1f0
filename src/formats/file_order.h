// In memory, f32 and i32 tensors have the processor's byte order, so that they are plain arrays. All other formats
// are little-endian there, as all are in files. These functions take a tensor from the one to the other, either way.
#pragma once

#include "base/mapped_file.h"
#include "formats/format.h"

namespace skiff {

void swap_file_order(Format format, std::span<std::byte> bytes);

// The same bytes where the orders agree, and otherwise a copy.
Result<SharedBytes> with_file_order_swapped(Format format, const SharedBytes& bytes);

}  // namespace skiff
