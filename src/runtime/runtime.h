// Runs a traced model on its devices, a step at a time.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "device/device.h"
#include "graph/model_graph.h"
#include "runtime/footprint.h"
#include "runtime/pipeline.h"
#include "runtime/step.h"

namespace skiff {

// What one device holds of a plane: all of it, or some of its heads.
struct PlanePart {
    TensorType type;
    int device;
    Buffer* buffer;
    int64_t unit_bytes;  // on the device

    int64_t plain_unit_bytes() const { return stored_bytes(type.format, type.inner_elements()); }
};

// One tensor of the cache. Its units are pages or slots.
struct Plane {
    std::string name;
    TensorType type;
    std::optional<int> group;  // none for slots
    std::vector<PlanePart> parts;

    int64_t plain_unit_bytes() const { return stored_bytes(type.format, type.inner_elements()); }
};

// What a step leaves on the device for each wanted row.
enum class Pass {
    logits,
    shortlists,  // besides the logits
    drafts,      // both, from the attached drafter in place of the model
};

class Runtime {
public:
    // Reads the weights. The cache gets addresses for all that `limits` allow, and memory as commit() asks.
    // `workspace_bytes` is by device.
    static Result<std::unique_ptr<Runtime>> load(std::vector<std::unique_ptr<Device>> devices, ModelGraph model,
                                                 Placement placement, const StepLimits& limits,
                                                 std::span<const int64_t> workspace_bytes);
    Runtime(const Runtime&) = delete;
    Runtime& operator=(const Runtime&) = delete;
    ~Runtime();

    std::span<const std::unique_ptr<Device>> devices() const { return devices_; }
    const StepLimits& limits() const { return limits_; }
    const Traffic& traffic() const { return traffic_; }
    ExpertCounts expert_counts() const { return experts_ ? experts_->counts() : ExpertCounts(); }

    std::span<const Plane> planes() const { return planes_; }
    // Makes the pages of each group, and the slots, usable below these counts.
    Status commit(std::span<const int64_t> pages, int64_t slots);
    Status copy_page(int group, int32_t from, int32_t to);
    // Both wait for the device. `plain` holds the units one after another, in the plain layout.
    Status read_units(const Plane& plane, std::span<const int32_t> units, std::span<std::byte> plain);
    Status write_units(const Plane& plane, std::span<const int32_t> units, std::span<const std::byte> plain);

    // It does not wait for the device.
    Status launch(std::span<const StepPart> parts, Pass pass);
    // Runs the plan for steps of this size on no tokens, so that the first real one does not wait for it to be made.
    Status rehearse(const StepSize& size, Pass pass);
    // Rows of the last step, which last until the next. Unless there are none, both wait for the device.
    Result<std::span<float>> read_logits(int64_t first_row, int64_t rows);
    Result<std::span<const op::Shortlist::Entry>> read_shortlists(int64_t rows);
    Result<std::vector<KernelTime>> profile(std::span<const StepPart> parts);
    Status finish();

    // Fails once the cache's contents cannot be trusted: a device was lost, or a step broke off between two of them.
    Status check_intact() const;
    // Reaches lost devices again, and loads their part of the model anew. `trace` gives the model as load() got it.
    // The cache holds nothing of use afterwards.
    Status recover(const std::function<Result<ModelGraph>()>& trace);

private:
    // What one device holds.
    struct Shard {
        std::vector<std::unique_ptr<Buffer>> inputs;  // by the model's input; null for those of other devices
        std::unique_ptr<Buffer> workspace, step_data, exchange, logits, shortlists;
        std::unique_ptr<HostBuffer> transfers;  // for pages on their way to or from a saved state
        std::unique_ptr<Stream> stream;
    };
    struct Bucket {
        StepLayout layout;
        const Itinerary* itinerary;
        std::vector<BoundStage> stages;
        int logits_device = 0;
        bool overlaps = false;
    };

    Runtime(std::vector<std::unique_ptr<Device>> devices, Placement placement, StepLimits limits);
    // Gives each device that has no shard its own.
    Status load_shards(ModelGraph& model);
    Result<std::unique_ptr<Shard>> allocate_shard(const PlacedModel& placed, int device,
                                                  std::span<const TensorType> types);
    // Gives the plain bytes of offloaded experts, by input.
    Result<std::vector<SharedBytes>> load_weights(ModelGraph& model, std::span<const std::unique_ptr<Shard>> shards,
                                                  std::span<const std::vector<TensorType>> types);
    Status load_experts(const PlacedModel& placed, std::vector<SharedBytes> weights);
    Status allocate_host(const ModelGraph& model);
    void list_planes(const PlacedModel& placed);
    Status join_devices();
    Status grow_workspace(int device, int64_t bytes);
    Status commit_units(std::optional<int> group, int64_t count, int64_t& committed);
    Result<std::span<std::byte>> transfer_room(int device, int64_t bytes);
    Status read_part(const PlanePart& part, std::span<const int32_t> units, std::span<std::byte> plain);
    Status write_part(const PlanePart& part, std::span<const int32_t> units, std::span<const std::byte> plain);
    Bindings bind(const Stage& stage, const Bucket& bucket, Pass pass) const;
    Role role_for(const StepSize& size, Pass pass) const;
    Result<Bucket*> bucket(const Bounds& bounds, Pass pass, Role role);
    Result<Bucket*> stage(std::span<const StepPart> parts, const StepSize& room, Pass pass);
    Status read(std::span<std::byte> destination, BufferRef source);
    // Passes on the outcome of work in the pipeline, and empties it after a failure.
    Status guard(Status outcome);

    std::vector<std::unique_ptr<Device>> devices_;
    std::vector<Remote*> remotes_;  // by device; null for those of this process
    Placement placement_;
    StepLimits limits_;
    Traffic traffic_;
    TensorType logits_type_;
    std::vector<Paging> groups_;
    std::vector<std::optional<StepSource>> step_sources_;  // by input
    std::vector<Itinerary> itineraries_;
    std::optional<int64_t> least_streamed_tokens_;

    std::vector<Plane> planes_;
    std::vector<int64_t> committed_pages_;  // by group
    int64_t committed_slots_ = 0;

    std::unique_ptr<HostBuffer> staging_, host_logits_, host_shortlists_;
    int64_t staged_bytes_ = 0;  // the part of staging_ that a stream may not have read yet
    StagedStep staged_;
    int logits_device_ = 0;  // of the last step
    Pipeline pipeline_;
    Status damage_;

    // By device.
    std::vector<int64_t> workspace_bytes_;
    std::vector<std::unique_ptr<Shard>> shards_;
    std::unique_ptr<ExpertCache> experts_;
    std::map<std::tuple<Bounds, Pass, Role>, Bucket> buckets_;
    BoundCollective joined_;
};

}  // namespace skiff
