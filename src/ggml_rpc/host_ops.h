// The ops that only move or order elements. They work where the client's memory is.
#pragma once

#include "ggml_rpc/client_graph.h"
#include "ggml_rpc/mirrors.h"

namespace skiff::ggml_rpc {

struct HostOp {
    std::string_view op;
    int sources;  // the first ones, which must be there
    // Checks the node before it touches anything, and tells the mirrors what it writes.
    Status (*run)(const ClientNode& node, Mirrors& mirrors);
    bool writes_whole_result = true;
};

std::span<const HostOp> host_ops();

}  // namespace skiff::ggml_rpc
