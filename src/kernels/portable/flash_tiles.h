// FlashAttention on matrix tiles, for keys and values that lie in pages. Queries, keys, values and weights pass
// through workgroup memory as f16, 128 columns at a time.
//
// Each 16 rows have a few subgroups, the slices, which share out the keys of a score and the columns of a result. For
// the softmax each row has a team.
#pragma once

#include "kernels/portable/flash.h"
#include "kernels/tile.h"

namespace skiff::portable {

struct FlashPage {
    std::function<Index(U32 key)> row_of;  // for a key that no row sees, that of another, which is sure to be finite
    std::function<F32(const FlashRow& row, U32 key, F32 product)> score;
};

// In this unit no value of the format passes the largest f16.
float cache_unit(Format format);

class TiledBand {
public:
    // The height of a band for this many rows, if the device and the planes suit.
    static std::optional<int> choose_rows(const Job& job, const TensorType& keys, const TensorType& values,
                                          int64_t wanted_rows);
    static int group_size(const FlashSizes& sizes, int subgroup_size);

    TiledBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot,
              const Matrix& keys, const Matrix& values);

    using Meet = std::function<void(const FlashPage&)>;
    // As FlashBand's.
    void attend(const std::function<FlashRow(U32 place)>& row_at, const std::function<void(const Meet&)>& walk) const;

private:
    // Some blocks of 32 columns, of all the keys or all the values of a page.
    struct Chunk {
        bool is_of_values;
        int first_block, blocks;
    };
    using Fetched = std::vector<HeldBlocks>;

    int slice_tiles() const { return flash_keys / tile_size / slices_; }  // of each four
    U32 own_tile(int i) const { return slice_ * slice_tiles() + i; }

    F32 load_queries(const FlashRow& row, std::vector<FactorTile>& tiles) const;
    Fetched fetch(const Chunk& chunk, const FlashPage& page) const;
    void stage(const Chunk& chunk, const Fetched& fetched) const;
    void add_scores(const Chunk& chunk, const std::vector<FactorTile>& queries, const std::vector<SumTile>& sums) const;
    void store_tiles(std::span<const SumTile> tiles) const;
    void weigh(const FlashRow& row, const FlashPage& page, F32 unit) const;
    void add_values(const Chunk& chunk, const std::vector<SumTile>& results) const;
    void write(const FlashRow& row, const std::vector<SumTile>& results) const;

    int64_t heads_;
    int slices_, team_size_;
    Matrix queries_, keys_, values_;
    FlashOutput output_;
    std::vector<Chunk> key_chunks_, value_chunks_;
    Shared<U32> chunk_, weights_;
    Shared<F32> scores_, kept_;
    U32 own_row_, member_, slice_, tile_row_;
    Var<F32> maximum_, sum_;  // the sum covers only this member's keys
};

}  // namespace skiff::portable
