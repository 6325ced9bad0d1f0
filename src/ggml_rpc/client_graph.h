// A ggml graph: ops in order, each reading and writing the client's memory.
#pragma once

#include <bit>
#include <optional>

#include "ggml_rpc/memory.h"

namespace skiff::ggml_rpc {

struct ClientNode {
    std::string_view op;
    std::string name;
    Tensor result;  // never empty
    std::array<std::optional<Tensor>, max_sources> sources;
    Parameters parameters;

    const Tensor& source(int slot) const { return *sources[slot]; }
    float real_parameter(int index) const { return std::bit_cast<float>(parameters[index]); }
    std::string label() const;  // "MUL_MAT 'Qcur-0'"
    Status expect_sources(int count) const;
};

// The nodes that have work to do: no views, and none that is empty or switched off.
Result<std::vector<ClientNode>> read_client_graph(std::span<const std::byte> message, const ClientMemory& memory,
                                                  uint32_t device);

}  // namespace skiff::ggml_rpc
