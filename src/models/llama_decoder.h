#pragma once

#include <functional>

#include "layers/attention.h"
#include "layers/experts.h"

namespace skiff {

// The body that Llama shares with its descendants: RMS norms before attention and before a SwiGLU. With
// `experts`, their mixture takes the SwiGLU's place, except in blocks that have its tensors.
void trace_llama_decoder(ModelBuilder& model, int64_t width, const AttentionSettings& attention,
                         const std::optional<ExpertSettings>& experts = {});

// The same with another kind of attention.
using AttentionLayer = std::function<Value(const std::string& prefix, const Value& x)>;
void trace_llama_decoder(ModelBuilder& model, int64_t width, const AttentionLayer& attention,
                         const std::optional<ExpertSettings>& experts);

}  // namespace skiff
