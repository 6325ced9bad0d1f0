// Writing a model again, in other types or in other parts. One tensor is in memory at a time.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "gguf/writer.h"
#include "quantize/importance.h"
#include "quantize/mix.h"

namespace skiff::quantize {

struct PlannedTensor {
    StoredTensor source;
    Format format;
    Format wanted;                  // as in ChosenType
    std::vector<float> importance;  // a row for each matrix of the tensor, or nothing

    TensorInfo result() const { return {source.name, format, source.shape}; }
};

struct Plan {
    Metadata metadata;
    std::vector<PlannedTensor> tensors;
};

// What becomes of a tensor that is quantized already, when another type is chosen for it.
enum class Requantize { refuse, allow, keep };

Plan plan_copy(const ModelFile& file);
// `importance` may be null. Reads no matrices.
Result<Plan> plan_types(const ModelFile& file, const TypeChoices& choices, const Importance* importance,
                        Requantize requantize);

// Refuses a tensor that lacks importance and whose type needs it.
Status check_importance(const Plan& plan, const Mix* mix);

std::vector<std::string> output_paths(const Plan& plan, const std::string& path, SplitLimits limits);

// Hears often how many weights are done. An error stops the work, and leaves no file.
using ProgressSink = std::function<Status(int64_t weights)>;

// 0 threads picks by the cores. The files do not depend on it.
Status write_plan(const Plan& plan, const std::string& path, SplitLimits limits, int threads,
                  const ProgressSink& progress);

}  // namespace skiff::quantize
