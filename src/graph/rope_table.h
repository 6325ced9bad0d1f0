// Turns a model's rope settings into the operands of op::Rope.
#pragma once

#include <array>
#include <vector>

#include "graph/ops.h"

namespace skiff {

struct RopeSettings {
    enum class Mode {
        adjacent,              // pairs (2i, 2i + 1); in all other modes the pairs are split in halves
        halves,                // "NeoX"
        sections,              // four position axes, each turning a run of pairs ("mrope")
        interleaved_sections,  // the first three axes take turns ("imrope")
        vision,                // as `sections`, with `dims` pairs, and frequencies that restart in each run
    };

    // Slow pairs are stretched by `scale` and fast ones are not, with a ramp between. It is off while `mix` is zero.
    struct Yarn {
        float mix = 0;  // GGUF's ext_factor: 1 for plain YaRN, which also raises the magnitude by 1 - 0.1 ln(scale)
        int64_t original_context = 0;
        float beta_fast = 32;  // turns over the original context, at the two ends of the ramp
        float beta_slow = 1;
        bool truncate = true;  // whether the ramp is widened to whole pairs
    };

    Mode mode = Mode::adjacent;
    int64_t dims = 0;    // elements that turn
    int64_t offset = 0;  // the first of them
    float base = 10000;
    float scale = 1;  // multiplies positions: the reciprocal of a model's scaling factor
    float magnitude = 1;
    Yarn yarn;
    std::vector<float> factors;            // none, or a divisor for each pair's frequency
    std::array<int64_t, 4> sections = {};  // pairs for each axis
    bool inverse = false;
};

struct RopeTable {
    op::Rope rope;
    TensorType type;  // f32[pairs, position axes]
    std::vector<float> frequencies;
};

// Settings come from files, so any of them may be wrong.
Result<RopeTable> make_rope_table(const RopeSettings& settings);

}  // namespace skiff
