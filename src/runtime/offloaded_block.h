#pragma once

#include <array>
#include <optional>
#include <vector>

#include "graph/graph.h"

namespace skiff {

// The routed experts of a block, all of which lie in the host's memory, and the work that the router's GPU takes over.
// The graph has their nodes up to three times, and a step runs either the first two or the third:
//   cold      on the CPU, with no_expert in place of the hot ones' ids;
//   hot       on the GPU, with copies of the most used experts, and with no share for the slots of others;
//   streamed  on the GPU, with all experts, which are sent there for this one step.
// Streamed experts come in two halves, those before the activation and those after, so that one half can travel while
// the other is in use.
struct OffloadedBlock {
    // Inputs of the model, by index.
    struct Tensor {
        size_t whole;
        int half;
        std::optional<size_t> hot, streamed;
    };
    struct Hot {
        int64_t count;
        size_t ids, mix;    // inputs
        size_t first_node;  // of the cold ones, which the hot ones follow
    };
    struct Streamed {
        int64_t least_tokens;  // of a step for which it pays
        std::array<size_t, 2> first_nodes;
        Value sum;
    };

    size_t route_node;
    int64_t experts;
    std::vector<Tensor> tensors;
    Value ids, mix;  // the router's
    Value sum;       // which later nodes read, unless the step is streamed
    std::optional<Hot> hot;
    std::optional<Streamed> streamed;
};

}  // namespace skiff
