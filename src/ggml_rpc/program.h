// A client's graph, cut into segments for the device and the ops between them.
#pragma once

#include <variant>

#include "ggml_rpc/host_ops.h"
#include "ggml_rpc/segment.h"

namespace skiff::ggml_rpc {

struct HostStep {
    const HostOp* op;
    ClientNode node;
};

using ProgramStep = std::variant<Segment, HostStep>;

// The steps leave in memory just what the nodes would, one after another. A result that is overwritten before anything
// reads it there is not among its segment's outputs, and so may vanish in fusion.
Result<std::vector<ProgramStep>> translate(std::span<const ClientNode> nodes, const Device& device, Mirrors& mirrors);

}  // namespace skiff::ggml_rpc
