// Runs a traced model on one device, a step at a time.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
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

class Runtime {
public:
    // Reads the weights. The cache gets addresses for `limits.pages`, and memory as commit_pages() asks.
    static Result<std::unique_ptr<Runtime>> load(std::unique_ptr<Device> device, ModelGraph model,
                                                 const StepLimits& limits, int64_t workspace_bytes);
    Runtime(const Runtime&) = delete;
    Runtime& operator=(const Runtime&) = delete;
    ~Runtime();

    Device& device() { return *device_; }
    const StepLimits& limits() const { return limits_; }
    const Traffic& traffic() const { return traffic_; }

    // Makes the pages below `count` usable.
    Status commit_pages(int64_t count);
    Status copy_page(int32_t from, int32_t to);

    // Gives the wanted rows of logits, which last until the next step. Without any, it does not wait for the device.
    Result<std::span<float>> run(std::span<const StepPart> parts);
    Result<std::vector<KernelTime>> profile(std::span<const StepPart> parts);
    Status finish();

private:
    struct Bucket {
        StepLayout layout;
        std::unique_ptr<Plan> plan;
        Bindings bindings;
    };
    struct Cache {
        Buffer* buffer;
        int64_t page_bytes;
    };

    Runtime(std::unique_ptr<Device> device, const StepLimits& limits);
    Status allocate(int64_t workspace_bytes);
    Status replace_workspace(int64_t bytes);
    Status load_inputs(ModelGraph& model, int64_t weight_bytes);
    Result<Bucket*> bucket(const Bounds& bounds);
    Result<Bucket*> stage(std::span<const StepPart> parts, const StepSize& size);

    std::unique_ptr<Device> device_;
    StepLimits limits_;
    Traffic traffic_;
    Graph graph_;

    std::vector<std::variant<StepInput, std::unique_ptr<Buffer>>> inputs_;
    std::vector<Cache> caches_;
    int64_t committed_pages_ = 0;

    std::unique_ptr<Buffer> workspace_, step_data_, logits_;
    int64_t workspace_bytes_ = 0;
    std::unique_ptr<HostBuffer> staging_, host_logits_;
    int64_t staged_bytes_ = 0;  // the part of staging_ that the stream may not have read yet

    std::map<Bounds, Bucket> buckets_;
    std::unique_ptr<Stream> stream_;
};

}  // namespace skiff
