// A placed model, cut into graphs that each run on one device.
#pragma once

#include "runtime/placement.h"

namespace skiff {

enum class Role { model, streaming_model, drafter };  // the second has its offloaded experts streamed

// A value that a later stage reads. It lies at one offset in the exchange buffers of all devices and of the host.
struct Crossing {
    TensorType type;
    int64_t offset = 0;
};

// What the host does for an offloaded block before a wave: it divides the router's choices between hot and cold
// experts, or brings a half of the streamed ones.
struct Errand {
    size_t block;
    std::optional<int> half;
    std::optional<size_t> ids, mix;  // crossings, if it needs them
};

// A run of nodes on one device. Crossings are given by their index.
struct Stage {
    int device;
    int wave;  // stages of one wave are neighbours, and run at once on different devices
    Graph graph;
    struct Input {
        bool crosses;
        size_t index;  // of a crossing, or else of an input of the model
    };
    std::vector<Input> inputs;
    std::vector<size_t> outputs;  // after them come the logits, if it gives those
    bool gives_logits = false;
    std::vector<size_t> received, sent;  // from the host before it runs; to the host after
    std::vector<size_t> reduced;         // summed among the joined devices before it runs
    std::optional<Errand> errand;        // only the first stage of a wave has one
};

struct Itinerary {
    Role role;
    std::vector<Stage> stages;
    std::vector<Crossing> crossings;
    int64_t exchange_bytes = 0;

    // And one at a time. Then steps may follow each other closely, each on another device.
    bool visits_each_device_once() const;
};

// `types` has those of the model's inputs for each device. Crossings get room for `largest`.
Result<Itinerary> cut_into_stages(const ModelGraph& model, const Placement& placement,
                                  std::span<const std::vector<TensorType>> types, const Bounds& largest, Role role);

}  // namespace skiff
