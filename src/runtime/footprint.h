// How a traced model lies on a device, and what it costs there. Nothing here touches device memory.
#pragma once

#include "device/device.h"
#include "graph/model_graph.h"
#include "runtime/step.h"

namespace skiff {

// The bytes that generating one token must read.
struct Traffic {
    int64_t weight_bytes = 0;           // tables that are only looked up count one row
    int64_t cache_bytes_per_token = 0;  // for each cached token, in groups without a window
    int64_t state_bytes = 0;            // for each sequence
    struct Window {
        int64_t tokens;
        int64_t bytes_per_token;
    };
    std::vector<Window> windows;

    // All but the weights, for one sequence.
    int64_t sequence_bytes(int64_t length) const;
};

enum class Role { model, drafter };

// The model's graph with weights and caches in the layouts that the device wants, and caches of the limits' sizes.
// That of an attached drafter has the same inputs.
Graph lay_out(const ModelGraph& model, const Device& device, const StepLimits& limits, Role role = Role::model);

struct Storage {
    int64_t weight_bytes = 0;
    std::vector<int64_t> page_bytes;  // by group, over all layers
    int64_t slot_bytes = 0;
    Traffic traffic;
};

Result<Storage> measure_storage(const ModelGraph& model, const Device& device);

// For one row of the logits.
int64_t shortlist_bytes(const TensorType& logits);

struct WorkingMemory {
    int64_t workspace_bytes = 0;
    int64_t total_bytes = 0;  // with the step data, the logits and their shortlists
};

// Fails if the device lacks a kernel for the model.
Result<WorkingMemory> measure_working_memory(const ModelGraph& model, const Device& device, const StepLimits& limits);

}  // namespace skiff
