// Rotary position embedding, as a model's settings describe it.
#pragma once

#include "graph/rope_table.h"
#include "layers/model_builder.h"

namespace skiff {

// The operands that all layers share.
struct Rotary {
    op::Rope rope;
    Value positions;
    Value frequencies;

    // Turns [tokens, heads, size] by the tokens' own positions, or by those given.
    Value turn(Graph& graph, const Value& heads, const Value& other_positions = {}) const {
        return graph.apply(rope, {heads, other_positions ? other_positions : positions, frequencies});
    }
};

Rotary read_rotary(ModelBuilder& model, RopeSettings::Mode mode, int64_t head_size);
// For the sliding blocks of a family in which they have a rope of their own, which is never stretched.
Rotary read_window_rotary(ModelBuilder& model, RopeSettings::Mode mode, int64_t head_size);

// The two halves of read_rotary(), for a family that changes the settings between them.
RopeSettings read_rope_settings(ModelBuilder& model, RopeSettings::Mode mode, int64_t head_size);
Rotary make_rotary(ModelBuilder& model, RopeSettings settings);

}  // namespace skiff
