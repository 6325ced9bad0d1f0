#include "backends/vulkan/memory.h"

#include <algorithm>

#include "base/numeric.h"
#include "base/strings.h"

namespace skiff::vulkan {
namespace {

constexpr int64_t large_page_bytes = 2 << 20;

int64_t padded(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), tensor_alignment); }

class OwningBuffer : public GpuBuffer {
public:
    explicit OwningBuffer(Gpu& gpu) : gpu_(gpu) {}

    Status allocate(int64_t bytes, Place place) {
        SKIFF_TRY(create(bytes, 0));
        SKIFF_ASSIGN(Owned<VkDeviceMemory> memory, gpu_.allocate(needs_.size, needs_.memoryTypeBits, place));
        SKIFF_TRY(check(vk.BindBufferMemory(gpu_.device(), handle, memory.get(), 0), "giving memory to a buffer"));
        if (place != Place::device) {
            void* data = nullptr;
            SKIFF_TRY(check(vk.MapMemory(gpu_.device(), memory.get(), 0, VK_WHOLE_SIZE, 0, &data), "mapping memory"));
            mapped = {static_cast<std::byte*>(data), static_cast<size_t>(bytes)};
        }
        memories_.push_back(std::move(memory));
        committed_ = static_cast<int64_t>(needs_.size);
        find_address();
        return {};
    }

    Status reserve(int64_t bytes) {
        SKIFF_TRY(create(bytes, VK_BUFFER_CREATE_SPARSE_BINDING_BIT | VK_BUFFER_CREATE_SPARSE_RESIDENCY_BIT));
        find_address();
        return {};
    }

    // It grows by a quarter at least, to keep allocations few, unless that much is not to be had.
    Status commit(int64_t bytes) override {
        SKIFF_ASSERT(bytes <= static_cast<int64_t>(needs_.size));
        if (bytes <= committed_ || grow_to(std::max(bytes, committed_ + committed_ / 4))) return {};
        return grow_to(bytes);
    }

private:
    Status create(int64_t bytes, VkBufferCreateFlags flags) {
        const VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                         .flags = flags,
                                         .size = static_cast<VkDeviceSize>(padded(bytes)),
                                         .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                                  VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                                  VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
        SKIFF_ASSIGN(buffer_, gpu_.create(vk.CreateBuffer, vk.DestroyBuffer, info,
                                          fmt::format("creating a buffer of {}", format_bytes(bytes))));
        handle = buffer_.get();
        vk.GetBufferMemoryRequirements(gpu_.device(), handle, &needs_);
        return {};
    }

    void find_address() {
        const VkBufferDeviceAddressInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                                .buffer = handle};
        address = vk.GetBufferDeviceAddress(gpu_.device(), &info);
    }

    Status grow_to(int64_t bytes) {
        const int64_t unit = round_up(large_page_bytes, static_cast<int64_t>(needs_.alignment));
        const int64_t end = std::min(round_up(bytes, unit), static_cast<int64_t>(needs_.size));
        // Some drivers allocate beyond the device's memory, and fail only at a later use.
        if (const int64_t free = gpu_.free_memory(); end - committed_ > free)
            return fail("out of memory on {}: {} more are needed, and {} are free", gpu_.name(),
                        format_bytes(end - committed_), format_bytes(free));
        while (committed_ < end) {
            const int64_t added = std::min(end - committed_, gpu_.capabilities().largest_allocation / unit * unit);
            SKIFF_ASSIGN(Owned<VkDeviceMemory> memory, gpu_.allocate(added, needs_.memoryTypeBits, Place::device));
            SKIFF_TRY(gpu_.bind_sparse(
                handle, {static_cast<VkDeviceSize>(committed_), static_cast<VkDeviceSize>(added), memory.get()}));
            memories_.push_back(std::move(memory));
            committed_ += added;
        }
        return {};
    }

    Gpu& gpu_;
    std::vector<Owned<VkDeviceMemory>> memories_;
    Owned<VkBuffer> buffer_;
    VkMemoryRequirements needs_ = {};
    int64_t committed_ = 0;
};

class SlabPart : public GpuBuffer {
public:
    SlabPart(std::shared_ptr<GpuBuffer> slab, int64_t offset) : slab_(std::move(slab)) {
        handle = slab_->handle;
        start = offset;
        address = slab_->address + offset;
    }

private:
    std::shared_ptr<GpuBuffer> slab_;
};

}  // namespace

Result<std::unique_ptr<GpuBuffer>> allocate_buffer(Gpu& gpu, int64_t bytes, Place place) {
    auto buffer = std::make_unique<OwningBuffer>(gpu);
    const Capabilities& capabilities = gpu.capabilities();
    if (bytes < capabilities.largest_allocation) {
        SKIFF_TRY(buffer->allocate(bytes, place));
    } else if (capabilities.sparse_buffers && place == Place::device) {
        SKIFF_TRY(buffer->reserve(bytes));
        SKIFF_TRY(buffer->commit(bytes));
    } else {
        return fail("out of memory on {}: {} are needed in one piece, and its driver gives at most {}", gpu.name(),
                    format_bytes(bytes), format_bytes(capabilities.largest_allocation));
    }
    return buffer;
}

Result<std::unique_ptr<GpuBuffer>> reserve_buffer(Gpu& gpu, int64_t bytes) {
    if (!gpu.capabilities().sparse_buffers || bytes <= large_page_bytes) return allocate_buffer(gpu, bytes);
    auto buffer = std::make_unique<OwningBuffer>(gpu);
    SKIFF_TRY(buffer->reserve(bytes));
    return buffer;
}

Result<std::unique_ptr<GpuBuffer>> WeightAllocator::allocate(Gpu& gpu, int64_t bytes) {
    constexpr int64_t slab_bytes = 2 * large_page_bytes;
    if (bytes > slab_bytes / 4) return allocate_buffer(gpu, bytes);
    std::shared_ptr<GpuBuffer> slab = slab_.lock();
    if (!slab || used_bytes_ + padded(bytes) > slab_bytes) {
        SKIFF_ASSIGN(slab, allocate_buffer(gpu, slab_bytes));
        slab_ = slab;
        used_bytes_ = 0;
    }
    return std::make_unique<SlabPart>(std::move(slab), std::exchange(used_bytes_, used_bytes_ + padded(bytes)));
}

}  // namespace skiff::vulkan
