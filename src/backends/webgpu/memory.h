#pragma once

#include <atomic>

#include "backends/webgpu/gpu.h"
#include "device/memory.h"

namespace skiff::webgpu {

// What the buffers of a device have in common.
struct Heap {
    explicit Heap(Gpu& owner);
    // WebGPU does not say, so the host's memory stands in.
    int64_t free_bytes() const;

    Gpu& gpu;
    const int64_t piece_bytes;  // a power of two that one binding can hold
    const int64_t bytes_at_start;
    std::atomic<int64_t> used_bytes = 0;
    std::atomic<int64_t> changes = 0;  // of buffers that grew or are gone; each makes bind groups stale
};

// A row of WebGPU's buffers, all but the last of piece_bytes. To grow, the last is copied to a larger one.
class PiecedBuffer : public Buffer {
public:
    struct Piece {
        Owned object;
        int64_t bytes;
    };

    static Result<std::unique_ptr<PiecedBuffer>> allocate(Heap& heap, int64_t bytes);
    static Result<std::unique_ptr<PiecedBuffer>> reserve(Heap& heap, int64_t bytes);
    ~PiecedBuffer() override;

    Status commit(int64_t bytes) override;

    const std::vector<Piece>& pieces() const { return pieces_; }
    int64_t usable_bytes() const { return usable_bytes_; }
    // As much of these bytes as one piece has.
    Range first_range(int64_t offset, int64_t bytes) const;

private:
    PiecedBuffer(Heap& heap, int64_t reserved_bytes) : heap_(heap), reserved_bytes_(reserved_bytes) {}
    Status grow(int64_t bytes);

    Heap& heap_;
    int64_t reserved_bytes_, usable_bytes_ = 0;
    std::vector<Piece> pieces_;
};

inline const PiecedBuffer& buffer_of(BufferRef place) { return *static_cast<const PiecedBuffer*>(place.buffer); }

// Fails unless a kernel can reach all of a tensor of this size.
Status check_reach(const Heap& heap, int64_t bytes);

}  // namespace skiff::webgpu
