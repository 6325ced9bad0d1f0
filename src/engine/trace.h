#pragma once

#include "gguf/model_file.h"
#include "layers/model_builder.h"

namespace skiff {

// The graph of the file's family. Every tensor must have a place in it. The result does not refer to `file`.
Result<TracedModel> trace_file(const ModelFile& file, CacheFormats formats, Task task = {});

}  // namespace skiff
