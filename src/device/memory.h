#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/result.h"

namespace skiff {

// Allocations, and the offsets of tensors in them, are multiples of this.
constexpr int64_t tensor_alignment = 256;

// Memory of one device. It must not outlive the device, nor be freed while a stream still uses it.
class Buffer {
public:
    virtual ~Buffer() = default;

    // Makes the first `bytes` of a reserved buffer usable. What is committed stays so, and never moves.
    virtual Status commit(int64_t /*bytes*/) { return {}; }

    uint64_t serial() const { return serial_; }

private:
    static inline std::atomic<uint64_t> made_ = 0;
    uint64_t serial_ = ++made_;
};

struct BufferRef {
    Buffer* buffer = nullptr;
    int64_t offset = 0;
    uint64_t serial = buffer ? buffer->serial() : 0;  // tells a new buffer from a freed one at its address

    BufferRef operator+(int64_t bytes) const { return {buffer, offset + bytes, serial}; }
    bool operator==(const BufferRef&) const = default;
};

// Host memory that a device's streams copy to and from fastest.
class HostBuffer {
public:
    virtual ~HostBuffer() = default;
    virtual std::span<std::byte> bytes() = 0;
};

}  // namespace skiff
