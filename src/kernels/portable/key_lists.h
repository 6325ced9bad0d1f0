// What the two kernels of SparseAttention share. Every token has keys of its own, so a workgroup takes a band of one
// token's heads, and meets that token's lists of keys a tile at a time. Splits take the tiles in turn.
#pragma once

#include "kernels/portable/flash.h"
#include "kernels/portable/planes.h"

namespace skiff::portable {

struct SparseBands {
    int64_t cache_heads, sharing;  // `sharing` heads read each cache head
    int rows;
    int splits = 1;

    int64_t parts() const { return ceil_div(sharing, rows); }
    int64_t per_token() const { return cache_heads * parts(); }
};

struct KeyList {
    static constexpr uint32_t none = UINT32_MAX;

    const Matrix& keys;
    const Matrix& values;  // the same object where a key begins with its value
    U32 turn;              // of this split
    U32 items;
    U32 any_entry;                          // one that has been written, unless there are no items
    std::function<U32(U32 item)> entry_of;  // or none; it takes items past the end too
    std::function<U32(U32 entry)> row_of;   // in the planes
};

class KeyLists {
public:
    KeyLists(const op::SparseAttention& op, const Job& job, const SparseBands& bands, Launch& launch);

    using Walk = std::function<void(const std::function<void(const KeyList&)>&)>;
    using RowAt = std::function<FlashRow(U32 place)>;
    // The whole kernel. `attend` runs in the workgroups of real tokens, and its walk visits each list.
    PortableLaunch record(const std::function<void(const RowAt&, const Walk&)>& attend) const;

private:
    struct Plane {
        Matrix keys;
        std::optional<Matrix> values;
        Input<U32> page_table;
    };

    std::optional<Plane> bind_plane(int key_slot, int table_slot);
    KeyList list_of(const Plane& plane, const TokenPlace& place, U32 turn, U32 items, U32 any_entry,
                    const std::function<U32(U32)>& entry_of) const;
    KeyList entry_list(const TokenPlace& place) const;

    const op::SparseAttention& op_;
    const Job& job_;
    SparseBands bands_;
    Launch& launch_;
    SequenceTable sequences_;
    std::optional<Input<U32>> chosen_;
    std::optional<Plane> entries_, recent_;
    U32 token_, cache_head_;
};

// The kernel on matrix tiles. It meets this many keys at a time, and suits only some nodes and devices.
constexpr int tiled_keys = 32;
std::optional<int> tiled_band_rows(const Job& job, Format keys, int64_t sharing);
PortableLaunch attend_on_tiles(const op::SparseAttention& op, const Job& job, const SparseBands& bands);

}  // namespace skiff::portable
