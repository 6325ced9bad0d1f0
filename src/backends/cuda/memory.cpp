#include "backends/cuda/memory.h"

#include <algorithm>

#include "base/numeric.h"
#include "base/strings.h"

namespace skiff::cuda {
namespace {

int64_t padded(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), tensor_alignment); }

Status check_allocation(Code code, const Gpu& gpu, int64_t bytes) {
    if (code != Code::out_of_memory) return gpu.check(code, "allocating memory");
    return fail("out of memory on {}: {} more are needed, and {} are free", gpu.name(), format_bytes(bytes),
                format_bytes(gpu.free_memory()));
}

class GpuBuffer : public Buffer {
public:
    GpuBuffer(const Gpu& owner, Address start) : gpu(owner), address(start) {}
    const Gpu& gpu;
    const Address address;
};

class AllocatedBuffer : public GpuBuffer {
public:
    using GpuBuffer::GpuBuffer;
    ~AllocatedBuffer() override { gpu.enter().free(address); }
};

// Addresses, with memory mapped behind them as it is committed.
class GrowingBuffer : public GpuBuffer {
public:
    GrowingBuffer(const Gpu& owner, Address start, int64_t size) : GpuBuffer(owner, start), size_(size) {}

    ~GrowingBuffer() override {
        const Driver& cuda = gpu.enter();
        for (size_t i = 1; i < ends_.size(); i++) cuda.unmap(address + ends_[i - 1], ends_[i] - ends_[i - 1]);
        cuda.free_addresses(address, size_);
    }

    Status commit(int64_t bytes) override {
        SKIFF_ASSERT(bytes <= size_);
        const int64_t begin = ends_.back(), added = round_up(bytes, gpu.reserve_unit()) - begin;
        if (added <= 0) return {};
        const Driver& cuda = gpu.enter();
        const AllocationProperties properties = {.location = {.index = gpu.index()}};
        uint64_t memory = 0;
        SKIFF_TRY(check_allocation(cuda.create_memory(&memory, added, &properties, 0), gpu, added));
        const Code mapped = cuda.map(address + begin, added, 0, memory, 0);
        cuda.release_memory(memory);  // the mapping keeps it
        SKIFF_TRY(check_allocation(mapped, gpu, added));
        const MemoryAccess access = {properties.location};
        if (const Code opened = cuda.set_access(address + begin, added, &access, 1); opened != Code::success) {
            cuda.unmap(address + begin, added);
            return check_allocation(opened, gpu, added);
        }
        ends_.push_back(begin + added);
        return {};
    }

private:
    int64_t size_;
    std::vector<int64_t> ends_ = {0};  // of the mappings
};

class PinnedBuffer : public HostBuffer {
public:
    PinnedBuffer(const Gpu& gpu, std::span<std::byte> bytes) : gpu_(gpu), bytes_(bytes) {}
    ~PinnedBuffer() override { gpu_.enter().free_host(bytes_.data()); }
    std::span<std::byte> bytes() override { return bytes_; }

private:
    const Gpu& gpu_;
    std::span<std::byte> bytes_;
};

}  // namespace

Address address_of(BufferRef memory) {
    return memory.buffer ? static_cast<GpuBuffer*>(memory.buffer)->address + memory.offset : 0;
}

Result<std::unique_ptr<Buffer>> allocate_buffer(const Gpu& gpu, int64_t bytes) {
    Address address = 0;
    SKIFF_TRY(check_allocation(gpu.enter().allocate(&address, padded(bytes)), gpu, bytes));
    return std::make_unique<AllocatedBuffer>(gpu, address);
}

Result<std::unique_ptr<Buffer>> allocate_pooled_buffer(const Gpu& gpu, int64_t bytes, Handle stream) {
    if (!gpu.attribute(Attribute::memory_pools)) return allocate_buffer(gpu, bytes);
    Address address = 0;
    SKIFF_TRY(check_allocation(gpu.enter().allocate_pooled(&address, padded(bytes), stream), gpu, bytes));
    return std::make_unique<AllocatedBuffer>(gpu, address);
}

Result<std::unique_ptr<Buffer>> reserve_buffer(const Gpu& gpu, int64_t bytes) {
    if (!gpu.attribute(Attribute::virtual_memory)) return allocate_buffer(gpu, bytes);
    const Driver& cuda = gpu.enter();
    const int64_t size = round_up(padded(bytes), gpu.reserve_unit());
    Address address = 0;
    SKIFF_TRY(gpu.check(cuda.reserve_addresses(&address, size, 0, 0, 0),
                        fmt::format("reserving addresses for {}", format_bytes(size))));
    return std::make_unique<GrowingBuffer>(gpu, address, size);
}

Result<std::unique_ptr<HostBuffer>> allocate_pinned(const Gpu& gpu, int64_t bytes) {
    void* data = nullptr;
    SKIFF_TRY(gpu.check(gpu.enter().allocate_host(&data, padded(bytes), 0),
                        fmt::format("pinning {} of host memory", format_bytes(bytes))));
    return std::make_unique<PinnedBuffer>(gpu, std::span(static_cast<std::byte*>(data), bytes));
}

}  // namespace skiff::cuda
