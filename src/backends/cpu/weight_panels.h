// The panels of a weight. One that memory had no room for is still the rows of its file, and is repacked as it is used.
#pragma once

#include "backends/cpu/call.h"

namespace skiff::cpu {

// Panels of one matrix. They are counted through all of a weight's matrices.
struct PanelRange {
    int64_t first, count;
    int64_t panel_rows, panel_bytes;
};

const std::byte* repack_from_file(const TensorType& type, const std::byte* rows, const PanelRange& range, int side);

// They last until this thread next asks for the same `side`, which is 0 or 1.
inline const std::byte* weight_panels(const Call& call, int slot, const PanelRange& range, int side = 0) {
    const auto* stored = call.input<std::byte>(slot);
    if (call.is_shared(slot)) [[unlikely]]
        return repack_from_file(call.input_type(slot), stored, range, side);
    return stored + range.first * range.panel_bytes;
}

}  // namespace skiff::cpu
