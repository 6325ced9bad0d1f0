// A model as a family traces it and a runtime runs it.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "base/mapped_file.h"
#include "graph/graph.h"

namespace skiff {

// The i32 inputs that describe one step.
enum class StepInput {
    sequences,    // [sequences, 4]: a SequenceSpan each
    tokens,       // [tokens]
    positions,    // [tokens]
    slots,        // [tokens]: where CacheWrite puts each token
    output_rows,  // [outputs]: the tokens whose logits are wanted
    page_table,   // [page_entries]
};
constexpr int step_input_count = 6;

// Gives an input's plain bytes. Nothing large is read until it is called.
using WeightLoader = std::function<Result<SharedBytes>()>;

// A cache is traced with one page, and the runtime decides how many there are.
enum class CachePlane { keys, values };

using InputSource = std::variant<StepInput, WeightLoader, CachePlane>;

struct ModelGraph {
    Graph graph;                       // in plain layouts; its one output is the logits, f32[outputs, vocabulary]
    std::vector<InputSource> sources;  // one for each input
};

}  // namespace skiff
