// FlashAttention for four rows, on keys and values in block formats. Nothing of them passes through workgroup memory:
// an invocation takes the same run of 16 columns from four of a page's keys, and of its values. Queries are rounded to
// bytes, so that scores are integer products, and values are summed in f32.
#pragma once

#include "kernels/portable/flash_tiles.h"
#include "kernels/portable/rounded_run.h"

namespace skiff::portable {

class RunBand {
public:
    static constexpr int rows = 4;

    static bool suits(const Job& job, const TensorType& keys, const TensorType& values);
    static int group_size(const Job& job, const TensorType& keys);

    RunBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot, const Matrix& keys,
            const Matrix& values);

    // As TiledBand's.
    void attend(const std::function<FlashRow(U32 place)>& row_at,
                const std::function<void(const TiledBand::Meet&)>& walk) const;

private:
    U32 own_key(int i) const;
    std::vector<CodedRun> load_runs(const Matrix& plane, const FlashPage& page) const;
    std::vector<RoundedRun> round_queries(const std::function<FlashRow(U32)>& row_at) const;
    void weigh(const FlashRow& row, const FlashPage& page) const;
    void add_values(const std::vector<CodedRun>& values) const;
    void write(const FlashRow& row) const;

    int64_t heads_;
    int runs_;  // of the wider plane, as a power of two
    int team_size_;
    Matrix queries_, keys_, values_;
    FlashOutput output_;
    Shared<F32> parts_;    // each run's part of a score; at the end, each invocation's sums for a row
    Shared<F32> weights_;  // of each key for the four rows, then what is kept of their sums
    U32 run_, own_row_, member_;
    Var<F32> maximum_, sum_;  // for the softmax, each row has a team
    Array<F32> columns_;
};

}  // namespace skiff::portable
