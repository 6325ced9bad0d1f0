// Watching what each weight matrix is multiplied by, on any device and for any family.
//
// The traced graph gets another output: for each token, the inputs of its products, side by side.
#pragma once

#include <string>
#include <vector>

#include "gguf/model_file.h"
#include "layers/model_builder.h"

namespace skiff {

// Where one weight's inputs lie in a row of that output.
struct MatrixInputs {
    std::string weight;
    int64_t columns;
    int64_t matrices = 1;  // experts or heads
    int64_t uses = 1;      // for each token
    int64_t first = 0;     // of the first use's input
    int64_t stride = 0;    // to the next use's
    // With experts, where their numbers lie, one for each use. Otherwise use u is of matrix u % matrices.
    std::optional<int64_t> experts_at;
};

// The output matrix is left out unless it is asked for. Every token of a chunk must then be an output.
Result<std::vector<MatrixInputs>> expose_matrix_inputs(TracedModel& traced, const ModelFile& file, bool with_output);

}  // namespace skiff
