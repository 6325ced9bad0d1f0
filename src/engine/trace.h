#pragma once

#include "gguf/model_file.h"
#include "layers/model_builder.h"

namespace skiff {

// The graph of the file's family. Every tensor must have a place in it. The result does not refer to a file.
// `attached` is ContextOptions::attached_file.
Result<TracedModel> trace_file(const ModelFile& file, CacheFormats formats, Task task = {},
                               const ModelFile* attached = nullptr);

}  // namespace skiff
