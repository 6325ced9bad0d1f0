#pragma once

#include "layers/attention.h"

namespace skiff {

// The body that Llama shares with its descendants: RMS norms before attention and before a SwiGLU.
void trace_llama_decoder(ModelBuilder& model, int64_t width, const AttentionSettings& attention);

}  // namespace skiff
