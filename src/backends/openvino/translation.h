// A whole schedule as one model of OpenVINO. Symbols become dynamic axes, so steps of all sizes share it.
#pragma once

#include "backends/openvino/ir.h"
#include "device/plan.h"

namespace skiff::openvino {

// A parameter or a result of the model, and the tensor that it stands for.
struct Link {
    int index;
    Location place;
    TensorType type;
};

// A parameter f32[1, 1, tokens, rows] that is added to attention's scores.
struct Mask {
    int parameter;
    bool causal;
    int64_t window;
    std::optional<int> distances;  // a parameter of the same shape, for ALiBi
};

// Planes that share a page table. The model keeps rows of each in a variable f32[1, heads, rows, width], and appends
// the step's. A plane's parameter gives the rows that a new request starts with.
struct PlaneGroup {
    Location sequences, page_table;
    Location slots;  // absent if the step writes none of them
    std::vector<Link> planes;
    std::vector<Mask> masks;
};

// The rows of a CacheWrite are a result, which the host rounds into their pages.
struct PageWrite {
    Link rows;  // the place and the type are the cache's
    Location slots;
    std::optional<int> queries;
};

struct Translation {
    Ir ir;
    std::vector<Link> inputs, outputs;
    std::vector<PlaneGroup> groups;
    std::vector<PageWrite> writes;
    std::optional<int> beams;  // a parameter i32[1] of 0, without which attention is not fused with its variables
};

bool can_translate(const Node& node);
// Inputs that came from Device::load() become constants.
Result<Translation> translate(const Schedule& schedule, const Bindings& bindings);

Element element_of(Format format);

}  // namespace skiff::openvino
