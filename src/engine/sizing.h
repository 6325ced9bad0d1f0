// Settles the sizes that a user left open, within a device's memory.
#pragma once

#include "cache/cache_shape.h"
#include "device/mapped_weights.h"
#include "engine/options.h"
#include "layers/model_builder.h"
#include "runtime/footprint.h"

namespace skiff {

struct Sizing {
    ContextOptions options;  // no size is 0
    StepLimits limits;
    CacheShape cache;
    int64_t workspace_bytes = 0;
    bool memory_limits_context = false;
    std::optional<WeightBudget> weight_budget;  // set if the weights do not all fit
};

// All that can be checked without a model.
Status check_options(const ContextOptions& options);

// A size that the user chose is met or is an error. One left open shrinks to what `device` has free.
Result<Sizing> choose_sizes(const TracedModel& traced, const Device& device, const ContextOptions& options);

}  // namespace skiff
