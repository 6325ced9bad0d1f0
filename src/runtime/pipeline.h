// Takes steps through their stages, and values from one device to the next by way of the host.
#pragma once

#include <string>

#include "device/collective.h"
#include "device/remote.h"
#include "runtime/expert_cache.h"
#include "runtime/stages.h"
#include "runtime/step.h"

namespace skiff {

struct KernelTime {
    std::string kernel;
    Node node;
    double seconds;
};

// A stage, compiled for one bucket and bound to its device's memory.
struct BoundStage {
    const Stage* stage;
    Stream* stream;
    Remote* remote;  // null for a device of this process
    Buffer* exchange;
    Buffer* step_data;  // null if an earlier stage has brought them to this device
    std::unique_ptr<Plan> plan;
    Bindings bindings;
};

// The joined devices, with the stream and the exchange buffer of each.
struct BoundCollective {
    std::unique_ptr<Collective> collective;
    std::vector<Stream*> streams;
    std::vector<Buffer*> exchanges;
};

// All that it points to must last until the step has left the pipeline.
struct StagedStep {
    std::span<const BoundStage> stages;
    std::span<const Crossing> crossings;
    const BoundCollective* joined = nullptr;
    ExpertCache* experts = nullptr;
    StepSize size;
    const std::byte* data = nullptr;                // in its StepLayout
    std::vector<std::span<const std::byte>> parts;  // of the data, to be sent
};

// A step's waves run one after another. Steps that overlap advance together, a wave at each start(), so that each
// device works on another of them.
class Pipeline {
public:
    // The host's exchange buffers, one for each step that may be under way.
    void set_exchanges(std::vector<std::unique_ptr<HostBuffer>> buffers);

    // It never waits for a step's last wave. Steps that overlap must have one itinerary, which visits each device
    // once.
    Status start(const StagedStep& step, bool overlaps);
    // Leaves nothing to wait for but the streams.
    Status enqueue_all();
    // Call it when every stream has finished.
    void clear() { count_ = 0; }
    // Runs a step by itself, and waits for it. Nothing may be under way.
    Result<std::vector<KernelTime>> profile(const StagedStep& step);

private:
    struct Flight {
        StagedStep step;
        size_t next = 0;  // the stage to be enqueued
        std::unique_ptr<HostBuffer> exchange;
    };

    Flight& flight(size_t age) { return flights_[(oldest_ + age) % flights_.size()]; }
    Status advance_all();

    std::vector<Flight> flights_;  // a ring
    size_t oldest_ = 0, count_ = 0;
    bool overlapping_ = false;
};

}  // namespace skiff
