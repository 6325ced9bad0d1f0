#pragma once

#include <span>

#include "gguf/model_file.h"
#include "layers/model_builder.h"

namespace skiff {

// Adds scale * left * right to each matrix of a stored tensor, as far as one input has its rows.
struct LowRankChange {
    RowOrigin origin;
    StoredTensor left;   // [matrices, rows, rank]
    StoredTensor right;  // [matrices, rank, columns]
    int64_t rank = 0;
    std::vector<float> scales;  // by matrix
    // For the rows that are looked up, and `right` is then [columns, rank]. Otherwise it is for the products.
    bool is_table = false;
};

// Gives each op that reads a changed weight two small products beside it, however many changes the weight has.
Status add_low_rank_changes(ModelGraph& model, std::span<const LowRankChange> changes);

}  // namespace skiff
