// The messages of ggml's RPC protocol. docs/ggml-rpc.md describes them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/byte_order.h"
#include "base/result.h"

namespace skiff::ggml_rpc {

// A client does not say which major version it speaks, and leaves unless the worker names that very one.
struct Version {
    static constexpr int oldest = 5, newest = 7;
    int major = newest;

    // Whether the commands that have no result get an empty reply. Writing and computing never do.
    bool acknowledges() const { return major < 6; }
    bool has_cache_flag() const { return major >= 7; }
};

enum class Command : uint8_t {
    alloc_buffer,
    get_alignment,
    get_max_size,
    buffer_get_base,
    free_buffer,
    buffer_clear,
    set_tensor,
    set_tensor_hash,
    get_tensor,
    copy_tensor,
    graph_compute,
    get_device_memory,
    init_tensor,
    get_alloc_size,
    hello,
    device_count,
    graph_recompute,
    memset_tensor,
};

constexpr int64_t transport_offer_bytes = 24;  // in both greetings; zeros decline RDMA
constexpr int64_t wire_tensor_bytes = 296;
constexpr int max_sources = 10;

using Parameters = std::array<int32_t, 16>;

// A tensor as the client describes it. Nothing in it is checked yet.
struct WireTensor {
    static constexpr uint32_t to_be_computed = 16;  // among the flags

    uint64_t id, buffer, address;
    uint32_t type, op, flags;
    std::array<uint32_t, 4> sizes, strides;
    Parameters parameters;
    std::array<uint64_t, max_sources> sources;  // ids, or 0
    std::string name;
};

// Takes the fields of a message in turn. The caller has checked its length.
class Fields {
public:
    explicit Fields(std::span<const std::byte> bytes) : rest_(bytes) {}

    template <class Number>
    Number take() {
        return load_little<Number>(skip(sizeof(Number)).data());
    }
    WireTensor take_tensor();
    std::span<const std::byte> skip(size_t bytes);
    int64_t left() const { return std::ssize(rest_); }

private:
    std::span<const std::byte> rest_;
};

struct CommandInfo {
    std::string_view name;
    int64_t fixed_bytes;
    bool has_tail = false;  // of any length, after those
};

Result<CommandInfo> describe(Command command, Version version);

// As ggml spells it, and for UNARY and GLU that of the function: "MUL_MAT", "SILU".
Result<std::string_view> op_of(const WireTensor& tensor);

}  // namespace skiff::ggml_rpc
