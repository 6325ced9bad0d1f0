// How a traced model lies on its devices, and what it costs there. Nothing here touches device memory.
#pragma once

#include "device/device.h"
#include "runtime/stages.h"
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
    void add(const Traffic& other);
};

// It refers to what it is made of.
struct PlacedModel {
    const ModelGraph& model;
    const Placement& placement;
    std::span<const std::unique_ptr<Device>> devices;
};

// The model's inputs in the layouts that one device wants, with caches of the limits' sizes.
std::vector<TensorType> lay_out(const PlacedModel& placed, int device, const StepLimits& limits);

Bounds largest_bounds(const StepLimits& limits);

// One for each role that the model has, in their order.
Result<std::vector<Itinerary>> make_itineraries(const PlacedModel& placed, const StepLimits& limits);

// Of one device.
struct Storage {
    int64_t weight_bytes = 0;
    struct Plane {
        std::optional<int> group;  // none if it has slots for states
        int64_t bytes;             // of one page or slot
    };
    std::vector<Plane> planes;
    int64_t reserve_unit = 1;
    Traffic traffic;
};

Result<Storage> measure_storage(const PlacedModel& placed, int device);

// For one row of the logits.
int64_t shortlist_bytes(const TensorType& logits);

// The buffers of a device besides its weights, cache and workspace. Those that it does not need have no bytes.
struct StepBuffers {
    int64_t step_data = 0, exchange = 0, logits = 0, shortlists = 0;
};

StepBuffers measure_step_buffers(const PlacedModel& placed, int device, std::span<const Itinerary> itineraries,
                                 const StepLimits& limits);

struct WorkingMemory {
    int64_t workspace_bytes = 0;
    int64_t total_bytes = 0;  // with the StepBuffers, the ExpertBuffers and the device's own for loading
};

// Fails if the device lacks a kernel for its part of the model.
Result<WorkingMemory> measure_working_memory(const PlacedModel& placed, int device,
                                             std::span<const Itinerary> itineraries, const StepLimits& limits);

}  // namespace skiff
