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
};

Rotary read_rotary(ModelBuilder& model, RopeSettings::Mode mode, int64_t head_size);

}  // namespace skiff
