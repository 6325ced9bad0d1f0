// What a Device also implements if another process does its work.
#pragma once

#include "device/device.h"
#include "graph/graph.h"

namespace skiff {

// Such a device takes whole graphs and chooses their kernels itself, so its plans list no steps. Once it is lost, every
// call that can fail does so with the cause, and the answers of the others mean nothing.
class Remote {
public:
    virtual ~Remote() = default;

    virtual Result<int64_t> measure_workspace(const Graph& graph, const Bounds& bounds) const = 0;
    virtual Result<std::unique_ptr<Plan>> compile(const Graph& graph, const Bounds& bounds) = 0;
    // As export_page() and import_page(), for many pages in a row.
    virtual Status export_pages(const TensorType& type, std::span<const std::byte> pages,
                                std::span<std::byte> plain) const = 0;
    virtual Status import_pages(const TensorType& type, std::span<const std::byte> plain,
                                std::span<std::byte> pages) const = 0;
    // Starts the work that its streams hold back until finish(), and does not wait for it.
    virtual Status submit() = 0;

    // Fails if the device is known to be lost. It does not wait.
    virtual Status status() const = 0;
    // Starts afresh. The buffers and plans from before must be gone.
    virtual Status reconnect() = 0;
};

inline Status check_reachable(const Device& device) {
    const auto* remote = dynamic_cast<const Remote*>(&device);
    return remote ? remote->status() : Status();
}

}  // namespace skiff
