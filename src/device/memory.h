#pragma once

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
};

struct BufferRef {
    Buffer* buffer = nullptr;
    int64_t offset = 0;

    BufferRef operator+(int64_t bytes) const { return {buffer, offset + bytes}; }
    bool operator==(const BufferRef&) const = default;
};

// Host memory that a device's streams copy to and from fastest.
class HostBuffer {
public:
    virtual ~HostBuffer() = default;
    virtual std::span<std::byte> bytes() = 0;
};

}  // namespace skiff
