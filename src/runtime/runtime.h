// Runs a traced model on one device, a step at a time.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device/device.h"
#include "graph/model_graph.h"
#include "runtime/footprint.h"
#include "runtime/step.h"

namespace skiff {

struct KernelTime {
    std::string kernel;
    Node node;
    double seconds;
};

// One tensor of the cache. Its units are pages or slots.
struct Plane {
    std::string name;
    TensorType type;
    std::optional<int> group;  // none for slots
    Buffer* buffer;
    int64_t unit_bytes;  // on the device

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
    static Result<std::unique_ptr<Runtime>> load(std::unique_ptr<Device> device, ModelGraph model,
                                                 const StepLimits& limits, int64_t workspace_bytes);
    Runtime(const Runtime&) = delete;
    Runtime& operator=(const Runtime&) = delete;
    ~Runtime();

    Device& device() { return *device_; }
    const StepLimits& limits() const { return limits_; }
    const Traffic& traffic() const { return traffic_; }

    std::span<const Plane> planes() const { return planes_; }
    // Makes the pages of each group, and the slots, usable below these counts.
    Status commit(std::span<const int64_t> pages, int64_t slots);
    Status copy_page(int group, int32_t from, int32_t to);
    // Both wait for the device. `plain` holds the units one after another, in the plain layout.
    Status read_units(const Plane& plane, std::span<const int32_t> units, std::span<std::byte> plain);
    Status write_units(const Plane& plane, std::span<const int32_t> units, std::span<const std::byte> plain);

    // It does not wait for the device.
    Status launch(std::span<const StepPart> parts, Pass pass);
    // Rows of the last step, which last until the next. Unless there are none, both wait for the device.
    Result<std::span<float>> read_logits(int64_t first_row, int64_t rows);
    Result<std::span<const op::Shortlist::Entry>> read_shortlists(int64_t rows);
    Result<std::vector<KernelTime>> profile(std::span<const StepPart> parts);
    Status finish();

private:
    struct Bucket {
        StepLayout layout;
        std::unique_ptr<Plan> plan;
        Bindings bindings;
    };

    Runtime(std::unique_ptr<Device> device, StepLimits limits);
    Status allocate(int64_t workspace_bytes);
    Status replace_workspace(int64_t bytes);
    Status commit_units(std::optional<int> group, int64_t count, int64_t& committed);
    Status load_inputs(ModelGraph& model, int64_t weight_bytes);
    Graph graph_for(Pass pass) const;
    Result<Bucket*> bucket(const Bounds& bounds, Pass pass);
    Result<Bucket*> stage(std::span<const StepPart> parts, Pass pass);
    Status read(std::span<std::byte> destination, BufferRef source);

    std::unique_ptr<Device> device_;
    StepLimits limits_;
    Traffic traffic_;
    Graph graph_, draft_graph_;
    std::vector<Paging> groups_;

    std::vector<std::variant<StepSource, std::unique_ptr<Buffer>>> inputs_;
    std::vector<Plane> planes_;
    std::vector<int64_t> committed_pages_;  // by group
    int64_t committed_slots_ = 0;

    std::unique_ptr<Buffer> workspace_, step_data_, logits_, shortlists_;
    int64_t workspace_bytes_ = 0;
    std::unique_ptr<HostBuffer> staging_, host_logits_, host_shortlists_;
    int64_t staged_bytes_ = 0;  // the part of staging_ that the stream may not have read yet
    std::vector<std::span<const std::byte>> staged_parts_;

    std::map<std::pair<Bounds, Pass>, Bucket> buckets_;
    std::unique_ptr<Stream> stream_;
};

}  // namespace skiff
