// FlashAttention for a few rows on row_dots.h, for quantized keys that lie in pages.
//
// An invocation holds one key of a page, and multiplies its stored levels by the band's queries, rounded to bytes.
// Then it holds one of every 64 columns of the page's values, and multiplies that by the weights, both in f16.
#pragma once

#include "kernels/portable/flash_tiles.h"

namespace skiff::portable {

class DottedBand {
public:
    static constexpr int group_size = flash_keys;
    static bool suits(const Job& job, const TensorType& keys, const TensorType& values);

    DottedBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot,
               const Matrix& keys, const Matrix& values);

    // As TiledBand's.
    void attend(const std::function<FlashRow(U32 place)>& row_at,
                const std::function<void(const TiledBand::Meet&)>& walk) const;

private:
    void round_queries(const std::function<FlashRow(U32)>& row_at) const;
    std::vector<F32> products(Index key_row) const;
    void weigh(const std::vector<FlashRow>& rows, const FlashPage& page, const std::vector<F32>& products) const;
    void stage_values(int first_column, const FlashPage& page) const;
    void write(const std::vector<FlashRow>& rows) const;

    int64_t heads_;
    int blocks_;  // of a key
    Matrix queries_, keys_, values_;
    FlashOutput output_;
    Shared<U32> query_bytes_;   // for each block, that of each row
    Shared<F32> query_terms_;   // for each block, the rows' scales and then their sums
    Shared<U32> weights_;       // for each row, pairs of keys
    Shared<U32> columns_;       // for each of 64 columns of the values, pairs of keys
    Array<F32> maxima_, sums_;  // a sum covers only this invocation's keys
    std::vector<Array<F32>> results_;
};

}  // namespace skiff::portable
