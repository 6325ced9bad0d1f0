// How a traced model lies on a device, and what it costs there. Nothing here touches device memory.
#pragma once

#include "device/device.h"
#include "graph/model_graph.h"
#include "runtime/step.h"

namespace skiff {

// The bytes that generating one token must read.
struct Traffic {
    int64_t weight_bytes = 0;           // tables that are only looked up count one row
    int64_t cache_bytes_per_token = 0;  // for each cached token
};

struct Footprint {
    int64_t weight_bytes = 0;
    int64_t page_bytes = 0;  // over all layers
    int64_t workspace_bytes = 0;
    int64_t logits_bytes = 0;
    int64_t step_bytes = 0;
    Traffic traffic;

    int64_t working_bytes() const { return workspace_bytes + logits_bytes + step_bytes; }
};

// The model's graph with weights and caches in the layouts that the device wants, and caches of `pages` pages.
Graph lay_out(const ModelGraph& model, const Device& device, int64_t pages);

// Fails if the device lacks a kernel for the model.
Result<Footprint> measure_footprint(const ModelGraph& model, const Device& device, const StepLimits& limits);

}  // namespace skiff
