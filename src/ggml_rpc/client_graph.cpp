#include "ggml_rpc/client_graph.h"

#include <algorithm>
#include <unordered_map>

#include "base/strings.h"

namespace skiff::ggml_rpc {
namespace {

using WireTensors = std::unordered_map<uint64_t, WireTensor>;

// Of the items that follow it.
Result<int64_t> take_count(Fields& fields, int64_t item_bytes) {
    if (fields.left() < int64_t{sizeof(uint32_t)}) return fail("the graph is cut short");
    const int64_t count = fields.take<uint32_t>();
    if (count * item_bytes > fields.left()) return fail("the graph is cut short");
    return count;
}

Result<const WireTensor*> find_tensor(const WireTensors& tensors, uint64_t id) {
    const auto found = tensors.find(id);
    if (found == tensors.end()) return fail("the graph refers to tensor {:#x}, which it lacks", id);
    return &found->second;
}

bool is_view(std::string_view op) {
    return op == "NONE" || op == "VIEW" || op == "RESHAPE" || op == "PERMUTE" || op == "TRANSPOSE";
}

Status locate_tensors(const WireTensor& wire, const WireTensors& tensors, const ClientMemory& memory, uint32_t device,
                      ClientNode& node) {
    const auto locate = [&](const WireTensor& described) -> Result<Tensor> {
        SKIFF_ASSIGN(const Tensor tensor, memory.locate(described));
        if (tensor.data && (*memory.find(tensor.buffer))->device != device)
            return fail("tensor '{}' is not on device {}", printable(described.name), device);
        return tensor;
    };
    SKIFF_ASSIGN(node.result, locate(wire));
    for (int slot = 0; slot < max_sources; slot++) {
        if (wire.sources[slot] == 0) continue;
        SKIFF_ASSIGN(const WireTensor* source, find_tensor(tensors, wire.sources[slot]));
        SKIFF_ASSIGN(node.sources[slot], locate(*source));
    }
    return {};
}

}  // namespace

std::string ClientNode::label() const { return fmt::format("{} '{}'", op, printable(name)); }

Status ClientNode::expect_sources(int count) const {
    for (int slot = 0; slot < count; slot++)
        if (!sources[slot]) return fail("source {} is missing", slot);
    return {};
}

Result<std::vector<ClientNode>> read_client_graph(std::span<const std::byte> message, const ClientMemory& memory,
                                                  uint32_t device) {
    Fields fields(message);
    SKIFF_ASSIGN(const int64_t node_count, take_count(fields, sizeof(uint64_t)));
    Fields order(fields.skip(node_count * sizeof(uint64_t)));
    SKIFF_ASSIGN(const int64_t tensor_count, take_count(fields, wire_tensor_bytes));
    WireTensors tensors;
    for (int64_t i = 0; i < tensor_count; i++) {
        const WireTensor tensor = fields.take_tensor();
        if (!tensors.emplace(tensor.id, tensor).second) return fail("the graph has tensor {:#x} twice", tensor.id);
    }
    if (fields.left() > 0) return fail("{} bytes follow the graph", fields.left());
    if (node_count > tensor_count) return fail("the graph has {} nodes and only {} tensors", node_count, tensor_count);

    std::vector<ClientNode> nodes;
    while (order.left() > 0) {
        SKIFF_ASSIGN(const WireTensor* wire, find_tensor(tensors, order.take<uint64_t>()));
        SKIFF_ASSIGN(const std::string_view op, op_of(*wire));
        if (is_view(op) || !(wire->flags & WireTensor::to_be_computed) || std::ranges::count(wire->sizes, 0u) > 0)
            continue;
        ClientNode& node = nodes.emplace_back(ClientNode{.op = op, .name = wire->name, .parameters = wire->parameters});
        if (const Status located = locate_tensors(*wire, tensors, memory, device, node); !located)
            return located.error().within(node.label());
    }
    return nodes;
}

}  // namespace skiff::ggml_rpc
