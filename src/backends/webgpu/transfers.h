#pragma once

#include "backends/webgpu/memory.h"

namespace skiff::webgpu {

// Moves bytes at any offset, as Stream does, although WebGPU moves only whole words and never within one buffer.
class Transfers {
public:
    explicit Transfers(Heap& heap) : heap_(heap) {}

    Status write(BufferRef destination, std::span<const std::byte> source);
    Status read(std::span<std::byte> destination, BufferRef source) const;
    Status copy(BufferRef destination, BufferRef source, int64_t bytes);
    Status fill(BufferRef destination, std::byte value, int64_t bytes);
    Status wait();

private:
    Status copy_range(const Range& destination, const Range& source);

    Heap& heap_;
    int64_t queued_bytes_ = 0;  // that WebGPU holds copies of
    std::unique_ptr<PiecedBuffer> between_;
};

}  // namespace skiff::webgpu
