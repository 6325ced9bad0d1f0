// A client's buffers. It may read and write any of their bytes at any time, so they lie in host memory as ggml has
// them.
#pragma once

#include <map>
#include <memory>

#include "ggml_rpc/protocol.h"
#include "ggml_rpc/tensor.h"

namespace skiff::ggml_rpc {

constexpr int64_t buffer_alignment = 64;

// Checks the type, the sizes and the strides. The result lies nowhere.
Result<Tensor> measure(const WireTensor& wire);

// A buffer's handle is also its first address. Addresses are made up, and never reused.
class ClientMemory {
public:
    struct Unmap {
        size_t bytes;
        void operator()(std::byte* data) const;
    };
    struct Block {
        uint32_t device;
        int64_t size;
        std::unique_ptr<std::byte, Unmap> data;
    };

    explicit ClientMemory(int64_t limit) : limit_(limit) {}

    Result<uint64_t> allocate(uint32_t device, uint64_t bytes);  // zeroed
    Result<const Block*> find(uint64_t handle) const;
    void release(uint64_t handle) { blocks_.erase(handle); }
    int64_t used(uint32_t device) const;
    int64_t room(uint32_t device) const;

    // The result is valid until its buffer is released. A tensor without elements needs no buffer.
    Result<Tensor> locate(const WireTensor& wire) const;

private:
    int64_t limit_;  // for each device
    uint64_t next_address_ = 1 << 16;
    std::map<uint64_t, Block> blocks_;
};

}  // namespace skiff::ggml_rpc
