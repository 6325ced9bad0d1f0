#include "backends/webgpu/memory.h"

#include <algorithm>
#include <bit>

#include "base/host.h"
#include "base/numeric.h"
#include "base/strings.h"

namespace skiff::webgpu {

Heap::Heap(Gpu& owner)
    : gpu(owner),
      piece_bytes(std::bit_floor(std::min<uint64_t>(gpu.adapter.largest_binding, uint64_t{1} << 32))),
      bytes_at_start(available_memory()) {}

int64_t Heap::free_bytes() const {
    const int64_t unused = std::max<int64_t>(bytes_at_start - used_bytes, 0);
    return gpu.adapter.kind == Adapter::discrete ? unused : std::min(unused, available_memory());
}

Status check_reach(const Heap& heap, int64_t bytes) {
    constexpr int64_t addressable = int64_t{4} << 32;
    const int64_t most = std::min(addressable, heap.piece_bytes * (heap.gpu.adapter.storage_bindings - 1));
    if (bytes <= most) return {};
    return fail("out of memory on {}: {} are needed for one tensor, and a kernel can reach at most {}",
                heap.gpu.adapter.name, format_bytes(bytes), format_bytes(most));
}

Result<std::unique_ptr<PiecedBuffer>> PiecedBuffer::allocate(Heap& heap, int64_t bytes) {
    std::unique_ptr<PiecedBuffer> buffer(new PiecedBuffer(heap, bytes));
    SKIFF_TRY(buffer->grow(bytes));
    return buffer;
}

Result<std::unique_ptr<PiecedBuffer>> PiecedBuffer::reserve(Heap& heap, int64_t bytes) {
    std::unique_ptr<PiecedBuffer> buffer(new PiecedBuffer(heap, bytes));
    SKIFF_TRY(buffer->grow(0));
    return buffer;
}

PiecedBuffer::~PiecedBuffer() {
    heap_.used_bytes -= usable_bytes_;
    heap_.changes++;
}

// Each growth costs a copy and new bind groups, so it is by half at least, where there is room.
Status PiecedBuffer::commit(int64_t bytes) {
    if (bytes <= usable_bytes_) return {};
    SKIFF_TRY(check_reach(heap_, bytes));
    constexpr int64_t least_step = 256 << 10;
    const int64_t ample = std::min(
        {usable_bytes_ + std::max(usable_bytes_ / 2, least_step), reserved_bytes_, round_up(bytes, heap_.piece_bytes)});
    return ample > bytes && grow(ample) ? Status() : grow(bytes);
}

Status PiecedBuffer::grow(int64_t wanted) {
    const int64_t bytes = round_up(std::max<int64_t>(wanted, 1), tensor_alignment);
    // Drivers that use the host's memory take it only at first use, when it is too late for an error.
    if (const int64_t free = heap_.free_bytes(); bytes - usable_bytes_ > free)
        return fail("out of memory on {}: {} more are needed, and {} are free", heap_.gpu.adapter.name,
                    format_bytes(bytes - usable_bytes_), format_bytes(free));
    while (usable_bytes_ < bytes) {
        const int64_t kept = usable_bytes_ % heap_.piece_bytes;
        const int64_t size = std::min(heap_.piece_bytes, bytes - usable_bytes_ + kept);
        Result<Owned> object = heap_.gpu.create_buffer(size);
        if (!object) return object.error().within("allocating " + format_bytes(size));
        if (kept > 0) {
            SKIFF_TRY(heap_.gpu.copy({object->get(), 0, kept}, {pieces_.back().object.get(), 0, kept}));
            pieces_.pop_back();
        }
        if (usable_bytes_ > 0) heap_.changes++;
        pieces_.push_back({*std::move(object), size});
        usable_bytes_ += size - kept;
        heap_.used_bytes += size - kept;
    }
    return {};
}

Range PiecedBuffer::first_range(int64_t offset, int64_t bytes) const {
    SKIFF_ASSERT(offset + bytes <= usable_bytes_);
    const int64_t within = offset % heap_.piece_bytes;
    return {pieces_[offset / heap_.piece_bytes].object.get(), within, std::min(bytes, heap_.piece_bytes - within)};
}

}  // namespace skiff::webgpu
