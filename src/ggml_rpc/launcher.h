// Compiles segments into plans, and runs them.
#pragma once

#include "ggml_rpc/segment.h"

namespace skiff::ggml_rpc {

class Launcher {
public:
    explicit Launcher(Lease& lease) : lease_(lease) {}

    // Segments with equal graphs and bounds share a plan, but not within a program: a plan is fastest when its bindings
    // stay the same.
    void begin_program();
    Result<std::shared_ptr<Plan>> compile(const Segment& segment);
    // Returns when the results are in the client's memory.
    Status run(const Segment& segment, Plan& plan, Mirrors& mirrors);

    int64_t compilations() const { return compilations_; }

private:
    struct Variants {
        std::vector<std::shared_ptr<Plan>> plans;
        size_t taken = 0;  // by the present program
    };

    Status make_room(int64_t transfer_bytes, int64_t workspace_bytes);

    Lease& lease_;
    // The counts, the inputs that are fed and the outputs lie at the same offsets in these two.
    std::unique_ptr<HostBuffer> staging_;
    LeasedBuffer transfers_;
    LeasedBuffer workspace_;
    int64_t transfer_bytes_ = 0, workspace_bytes_ = 0, compilations_ = 0;
    std::map<std::string, Variants> plans_;  // by graph and bounds
};

}  // namespace skiff::ggml_rpc
