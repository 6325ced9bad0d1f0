// FlashAttention in f32, for any way of listing the keys.
//
// A row is one head of one query. A workgroup takes a band of rows, and meets their keys a tile at a time with an
// online softmax. Within it, a team owns a few rows; each member scores four of a tile's keys, and accumulates four of
// every 64 output columns. With few bands the tiles are split among the workgroups along z, and a second launch merges
// their results.
#pragma once

#include <limits>

#include "kernels/portable/matrix.h"

namespace skiff::portable {

constexpr int flash_team_size = 16, flash_teams = 8, flash_group_size = flash_teams * flash_team_size;
constexpr int flash_keys = 4 * flash_team_size;  // in a tile
// A tile's values in f16 lie in pairs of keys. The padding spreads rows over memory banks.
constexpr int key_pairs = flash_keys / 2, pair_stride = key_pairs + 4;
constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

// Of a row's result, which is the output's unless a rotation follows.
int64_t value_width(const Job& job);

// For a node whose output is [T, heads, value size].
struct FlashSizes {
    int team_rows = 1;
    int splits = 1;
    int head_parts = 0;  // as in Tuning

    int band_rows() const { return flash_teams * team_rows; }
    bool merges(const Job& job) const;  // the merge also applies a rotation of the output
    int64_t scratch_bytes(const Job& job) const;
};

// The most whose accumulators stay in registers, and whose band fits in workgroup memory.
int most_team_rows(const Job& job);

struct FlashRow {
    Bool exists;  // past the band's end, the other fields repeat its last row
    U32 token, head, position;
};

struct FlashTile {
    // Keys that no row sees must load as zeros: they may hold NaN, which a weight of zero would not cancel.
    std::function<Run(U32 key, U32 column)> load_key, load_value;
    std::function<F32(const FlashRow& row, U32 key, F32 product)> score;  // -infinity for a hidden key
    U32 key_count;                                                        // later ones are hidden
};

// What to subtract from scores before exp(). While nothing is visible, the maximum itself would give NaN.
F32 shift_for(F32 maximum);

// Where rows go: to the node's output, or from a split to the scratch.
class FlashOutput {
public:
    FlashOutput(Launch& launch, const Job& job, bool is_split, int sink_slot);

    // It skips rows that do not exist, and columns past the width.
    using Write = std::function<void(U32 column, F32 accumulator)>;
    // Takes the row's highest score and sum of weights. Of the invocations that share the row, one leads.
    Write begin_row(const FlashRow& row, F32 maximum, F32 sum, Bool leads) const;

private:
    bool is_split_;
    int64_t heads_, width_;
    std::optional<Input<F32>> sinks_;
    Output<F32> words_;
};

class FlashBand {
public:
    FlashBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot);

    using Meet = std::function<void(const FlashTile&)>;
    // Computes and writes the rows. `walk` meets this split's tiles. The whole workgroup must reach both together.
    void attend(const std::function<FlashRow(U32 place)>& row_at, const std::function<void(const Meet&)>& walk) const;

private:
    Index tensor_row(const FlashRow& row) const { return Index(row.token) * heads_ + row.head; }
    U32 own_place(int r) const { return team_ + r * flash_teams; }
    U32 own_key(int k) const { return member_ + k * flash_team_size; }
    Ref<F32> column(int r, int value_chunk, int i) const {
        return columns_[(value_chunk * sizes_.team_rows + r) * 4 + i];
    }

    void add_products(const Array<F32>& parts, U32 width) const;
    void join_parts(const Array<F32>& parts) const;
    void weigh(const std::vector<FlashRow>& rows, const FlashTile& tile, const Array<F32>& scores) const;
    void add_values(int value_chunk, U32 key_count) const;
    void write_rows(const std::vector<FlashRow>& rows) const;

    FlashSizes sizes_;
    int64_t heads_;
    int value_chunks_;
    int head_parts_;  // neighbours in a team that score each other's keys too, each on a part of the columns
    Matrix queries_;
    FlashOutput output_;
    Shared<F32> by_row_;  // a chunk of the queries, then the weights
    Shared<F32> by_key_;  // a chunk of the keys, then of the values
    U32 team_, member_;
    Array<F32> maxima_, sums_, columns_;  // a sum covers only this member's keys
};

PortableLaunch merge_splits(const Job& job, int sink_slot, bool has_several = true);

}  // namespace skiff::portable
