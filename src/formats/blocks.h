// The block formats, each described once by an accessor. blocks/accessor.h says how.
#pragma once

#include "formats/blocks/grids.h"
#include "formats/blocks/grouped.h"
#include "formats/blocks/linear.h"
#include "formats/blocks/tables.h"

namespace skiff::blocks {

using All = decltype(Linear{} + Grouped{} + Tables{} + Grids{});

}  // namespace skiff::blocks
