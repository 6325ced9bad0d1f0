// A graph compiled for one device and one set of bounds: every kernel chosen, every value placed.
#pragma once

#include <any>
#include <optional>
#include <string>
#include <vector>

#include "device/memory.h"
#include "graph/ops.h"

namespace skiff {

struct Kernel {
    std::string name;
    int64_t scratch_bytes = 0;  // holds anything at the start, and is not kept
    std::any body;              // the back end's own description of the work
};

// The memory that one launch works on.
struct Bindings {
    std::vector<BufferRef> inputs;  // in the graph's order
    std::vector<BufferRef> outputs;
    BufferRef workspace;  // plans that never run at the same time may share it
    BufferRef counts;     // i32[symbol_count]: the real size of each symbol

    bool operator==(const Bindings&) const = default;
};

struct Location {
    enum Space { absent, input, output, workspace } space = absent;
    int64_t position = 0;  // an index among the inputs or outputs, or an offset in the workspace

    BufferRef resolve(const Bindings& bindings) const;  // null if absent
};

// An output never overlaps the step's inputs or scratch, unless its op works in place.
struct Step {
    Node node;
    Kernel kernel;
    std::vector<Location> inputs;
    std::vector<Location> outputs;
    Location scratch;
};

struct Schedule {
    Bounds bounds;
    std::vector<Step> steps;  // to be run one after another
    int64_t workspace_bytes = 0;
};

// Back ends derive from this to keep what replaying needs.
class Plan {
public:
    explicit Plan(Schedule schedule) : schedule_(std::move(schedule)) {}
    virtual ~Plan() = default;

    const Schedule& schedule() const { return schedule_; }

private:
    Schedule schedule_;
};

}  // namespace skiff
