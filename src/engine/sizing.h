// Settles the sizes that a user left open, within the devices' memory.
#pragma once

#include "cache/cache_shape.h"
#include "device/mapped_weights.h"
#include "device/registry.h"
#include "engine/options.h"
#include "layers/model_builder.h"
#include "runtime/footprint.h"

namespace skiff {

constexpr int64_t chat_snapshots = 2;  // the fewest with which a chat reuses its earlier turns

// Of one device.
struct MemoryUse {
    int64_t weight_bytes = 0;
    int64_t cache_bytes = 0;  // when it is full
    WorkingMemory working;
    int64_t spare_bytes = 0;                    // that are then still free
    std::optional<WeightBudget> weight_budget;  // set if the weights do not all fit
};

struct Sizing {
    ContextOptions options;  // no size is 0
    StepLimits limits;
    CacheShape cache;
    std::vector<MemoryUse> memory;  // by device
    bool memory_limits_context = false;
    std::optional<Error> shortage;  // if a device has too little memory; nothing else is set then
};

DeviceOptions device_options(const ContextOptions& options);

// All that can be checked without a model.
Status check_options(const ContextOptions& options);

// A size that the user chose is met or is a shortage. One left open shrinks to what the devices have free. With
// `only_device` the others are taken to have room for anything.
Result<Sizing> choose_sizes(const TracedModel& traced, const PlacedModel& placed, std::span<const int64_t> free_bytes,
                            const ContextOptions& options, std::optional<int> only_device = {});

// Whether the model fits, with a context that is long enough not to call for more devices.
bool is_satisfying(const Sizing& sizing);
// And with the snapshots that a chat needs.
bool is_roomy(const Sizing& sizing, const ContextOptions& options);

// The greatest number up to `most` that passes a test, or 0.
Result<int64_t> most_that_pass(int64_t most, const std::function<Result<bool>(int64_t)>& passes);

// Logs where the sizes fall short of what a user would expect.
void report_compromises(const TracedModel& traced, const ContextOptions& options, const Sizing& sizing);

}  // namespace skiff
