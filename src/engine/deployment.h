// Opens a model's devices and decides what each gets: as the options say, or as memory allows.
#pragma once

#include "engine/sizing.h"
#include "runtime/expert_offload.h"
#include "runtime/tensor_split.h"

namespace skiff {

using Rewrite = std::variant<std::monostate, TensorSplit, ExpertOffload>;

struct Deployment {
    std::vector<std::unique_ptr<Device>> devices;  // each has some work
    Rewrite rewrite;
    Placement placement;  // of the model that prepare_for() gives
    Sizing sizing;
};

// The traced model as its devices run it.
Result<ModelGraph> prepare_for(const Rewrite& rewrite, ModelGraph model);

// It reports the outcome, and touches no device's memory.
Result<Deployment> plan_deployment(const TracedModel& traced, const ContextOptions& options);

// The names in ContextOptions::device. An empty list has one empty name, which stands for the fastest device.
std::vector<std::string> listed_devices(std::string_view list);

}  // namespace skiff
